pytest_plugins = ["epochbench.plugin"]
