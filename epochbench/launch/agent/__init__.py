"""The process on each node that starts, watches and ends jobs.

A file is first read in a fork, which reports the installed libraries that it pulled in. The agents
then import those, but never the file itself. With --device cpu,cuda each rank imports DeepSpeed for
itself, since it picks its device at import. If a fork cannot run a CUDA kernel, each rank starts in
a new interpreter.

An agent ends its ranks when the leader's socket closes, and the kernel ends them if the agent dies.
The leader takes an agent for lost if it exits, or is silent for --hang-timeout and at least 10 s.
"""
