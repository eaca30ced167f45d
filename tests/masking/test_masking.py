"""Which arguments are secrets, and how they are kept out of text. All secrets here are made up."""

import json
import shlex
from urllib.parse import quote

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from epochbench.masking import Masker, mask_arguments, mask_command, secrets_in_environment

NAMES = """--token --hf-token --hf_token --hfToken -token --hftoken --push_to_hub_token --token-hf
--api-key --apikey --wandb-key --key --secret-key --aws_secret_access_key --password --dbpassword
--db-pass --pwd --password2 --client-secret --auth --credentials --hub.token --api-keys"""


@pytest.mark.parametrize("name", NAMES.split())
def test_a_secret_is_known_by_its_name(name):
    setting = name.lstrip("-")
    masked = mask_arguments([name, "s3 cr,t", f"{name}=a=b", f"+run.{setting}=xyz", "--lr", "3"])
    assert masked.arguments == [name, "***", f"{name}=***", f"+run.{setting}=***", "--lr", "3"]
    assert masked.secrets == ["s3 cr,t", "a=b", "xyz"]


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("--db postgres://u:§@db.invalid/runs", "dummypw"),
        ("--db=postgresql+psycopg://u:§@db.invalid:5432/runs", "p@ssw:rd"),
        ("redis://:§@cache.invalid", "a/b"),
        ("https://me@lab.invalid:§@git.invalid/a.git", "dummypw"),
        ("https://x-access-token:§@git.invalid/a.git", "dummypw"),
        ("https://§@git.invalid/a.git", "0123456789abcdef0123456789"),
        ("--db u:§@db.invalid/runs", "dummypw"),
        ("'https://data.invalid/a.tar?sv=1&sig=§&part=2'", "abc%2F"),
        ("'https://data.invalid/a?X-Amz-Signature=§'", "0a1b"),
        ("--dsn 'host=db password=§ port=5'", "dummypw"),
        ("--dsn 'Server=db;Pwd=§;'", "dummypw"),
        ("--options lr=1,api_key=§,depth=2", "dummy"),
        ("--set=logger.token=§", "dummy"),
        ("""--options '{"api_key": "§", "lr": 1}'""", 'du\\"mmy'),
        ("--options '{token: §}'", "dummy"),
        ("--header 'Authorization: Basic §'", "dTpw"),
        ("--header 'X-Api-Key: §'", "dummy"),
        ("--notify https://hooks.slack.com/services/§", "T0/B0/dummy"),
        ("--opts SOLVER.LR 1 DATA.API_KEY §", "dummy"),
        ("--password § --epochs 16", "16"),
        ("--password §", "-1x"),
        ("--secret-key § --lr 1", "-Dummy0000"),
        ("--use_auth_token §", "dummy0000"),
        ("--wandb_login §", "dummy"),
        ("https://§@git.invalid/a.git", "dummy0000"),
        ("-u me:§", "dummypw"),
        ("jdbc:oracle:thin:me/§@db.invalid:1521/runs", "dummypw"),
        ("https://chat.invalid/api/webhooks/§", "1/dummy"),
        ("'pipe:curl -s -u me:§ -o -'", "dummypw"),
        ("--extra '--lr 1 --token §'", "dummy"),
        ("--wandb §", "0123456789abcdef" * 2),
        ("--tracker-key §", "0123456789abcdef"),
        ("-t §", "hf_dummy0000"),
        ("§", "ghp_dummy0000"),
        ("--login=§", "sk-proj-dummy0000"),
        ("--id §", "AKIADUMMY00000000000"),
        ("§", "xoxb-0000-dummy"),
        ("§", "eyJkdW1teSI6ImR1bW15In0.eyJhIjoxfQ.c2ln"),
        ("--pem='§'", "-----BEGIN PRIVATE KEY-----\nZHVtbXk=\n-----END PRIVATE KEY-----"),
    ],
)
def test_a_secret_is_found_however_it_is_spelt(template, secret):
    masked = mask_arguments(shlex.split(template.replace("§", secret)))
    expected = shlex.split(template.replace("§", "***"))
    assert [word.replace("'", "") for word in masked.arguments] == expected
    assert masked.secrets == [secret]
    assert mask_arguments(masked.arguments).arguments == masked.arguments


@pytest.mark.parametrize(
    "command",
    [
        "--max-tokens 16 --max_new_tokens=8 --tokens 1B --tokens-per-batch 4096",
        "--tokenizer gpt2 --pad-token PAD --eos_token '</s>' --my-token '<x>' --token-dropout 0.1",
        "--pad-token-id 0 --cls-token learned --key-dim 64 --num-keys 8 --top-key 3",
        "--label-key target --sort-key length data.text_key=body --metric-key val/loss",
        "--use-auth-token data/ --hf-token --lr 1 --use_auth_token=True",
        "--token-file ~/token --password-file pw.txt --credentials account.json",
        "--sig 0.5 --s3_key data/a.tar --use-auth-token train --hf-token -v",
        "--passes 50 --forward-pass fused --monkey 3 --author me --bypass all",
        "--revision 0123456789abcdef0123456789abcdef01234567",
        "hf_datasets --out hf_checkpoints/2 --model hf_gpt2_small --backend sk-learn",
        "https://host.invalid:8080/@me/data hf://datasets/a/b@main --metric top:recall@10",
        "tcp://127.0.0.1:29500 git@host.invalid:me/repo.git --prompt 'the key is -x or it'",
    ],
)
def test_what_is_no_secret_stays_readable(command):
    assert mask_command(command) == command


def test_a_value_from_a_secret_variable_is_masked_under_any_name(monkeypatch):
    monkeypatch.setenv("TRACKER_API_KEY", "made-up-value")
    assert mask_arguments(["-k", "made-up-value"]).arguments == ["-k", "***"]


def test_each_of_several_values_is_masked():
    assert mask_command("--api-keys first second --lr 1") == "--api-keys '***' '***' --lr 1"


def test_a_password_in_a_variables_url_is_a_secret(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://me:made-up-value@db.invalid")
    assert "made-up-value" in secrets_in_environment()


@pytest.mark.parametrize(
    ("template", "is_other_work"),
    [
        ("--key {}", True),
        ("--pass={}", True),
        ("model.reduce_token={}", True),
        ("--ssh-key ~/.ssh/{}", True),
        ("--token {}", False),
        ("--api-key={}", False),
        ("db.password={}", False),
    ],
)
def test_a_masked_value_that_may_be_a_setting_still_counts_as_work(template, is_other_work):
    first, second = (mask_arguments(template.format(word).split()) for word in ("mean", "max"))
    assert first.arguments == second.arguments
    assert (first.work != second.work) == is_other_work


def test_a_secret_is_masked_as_yaml_escapes_it():
    secret = 'caf\xe9\\x41"\u20ac-made-up'
    assert Masker([secret]).text(yaml.dump(secret)) == '"***"\n'


SECRETS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1).map(
    lambda text: f"Zq9{text}9qZx"
)


@given(secret=SECRETS, attached=st.booleans())
def test_a_secret_inside_pytests_own_command_is_masked_however_it_is_quoted(secret, attached):
    script = shlex.join(["train.py", "--password", secret, "--max-tokens", "16"])
    option = [f"--script={script}"] if attached else ["--script", script]
    masked = mask_command(shlex.join(["pytest", "bench", *option]))
    assert "Zq9" not in masked
    assert "9qZx" not in masked
    assert "--max-tokens 16" in masked


@given(secret=SECRETS)
def test_a_secret_is_masked_however_a_script_prints_it(secret):
    printed = [secret, repr([secret]), json.dumps(secret), quote(secret, ""), shlex.quote(secret)]
    assert "Zq9" not in Masker([secret]).text(" ".join(printed))


def test_a_short_secret_leaves_other_words_whole():
    assert Masker(["ep"]).text("step 1, password=ep") == "step 1, password=***"


@given(st.lists(st.text("-=:,'\" \\token@/a")))
def test_any_arguments_can_be_masked(arguments):
    assert len(mask_arguments(arguments).arguments) == len(arguments)
