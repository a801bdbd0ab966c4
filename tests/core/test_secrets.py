import pytest

from loadgen.core.secrets import mask_arguments, mask_text, mask_values


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve m --api-key s3cr3t-one s3cr3t-two --port 1",
        "HF_TOKEN=s3cr3t vllm serve",
        '["--api-key", "s3cr3t"]',
        "args: [--api-key, s3cr3t]",
        "args:\n  - --hf-token\n  - s3cr3t",
        "env:\n  - name: HF_TOKEN\n    value: s3cr3t",
        '{"name": "VLLM_API_KEY", "value": "s3cr3t"}',
        "ENV HF_TOKEN s3cr3t",
        "cannot load hf_s3cr3tAAAAAAAAAAAAAAAA",
        '{"password": "a s3cr3t"}',
        "https://me:s3cr3t@host/v1",
        "https://host/v1?api-key=s3cr3t&x=1",
        "https://host/s3cr3t/v1",
        "Cannot reach http://host:8000/v1/team/bot1:s3cr3t/chat/completions: refused.",
        "https://host/v1?code=s3cr3t",
        "https://host?s3cr3t",
        "https://host/v1#s3cr3t",
        "https://github.com.example.org/s3cr3t",
        "  url: host/s3cr3t",
        "  metrics_url: 'me:s3cr3t@host'",
        "Authorization: Bearer s3cr3t",
        "rejected Bearer sk-s3cr3t-00",
        "['Basic s3cr3tZW9uZQ==']",
    ],
)
def test_a_secret_is_masked(text):
    assert "s3cr3t" not in mask_text(text)


@pytest.mark.parametrize(
    "text", ["--max-num-batched-tokens 2048", "--tokenizer gpt2", "max_tokens=5", "Basic authentication failed."]
)
def test_what_only_sounds_like_one_is_kept(text):
    assert mask_text(text) == text
    assert mask_arguments(text.split()) == text.split()


@pytest.mark.parametrize(
    "text",
    [
        "No metrics at http://localhost:8000/metrics.",
        "https://host/openai/v1/chat/completions?api-version=2025-04-01-preview",
        "See https://docs.vllm.ai/en/latest/usage/troubleshooting.html",
    ],
)
def test_a_url_that_can_hold_no_key_is_kept(text):
    assert mask_text(text) == text


def test_arguments_and_json_are_masked_by_name():
    arguments = ["--api-key", "a", "b", "--hf-token=c", "--port", "1"]
    assert mask_arguments(arguments) == ["--api-key", "***", "***", "--hf-token=***", "--port", "1"]
    assert mask_values({"a": [{"api_key": 5}], "max_tokens": 5}) == {"a": [{"api_key": "***"}], "max_tokens": 5}
