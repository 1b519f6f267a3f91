"""`transom generate --input --output`."""

import errno
import io
import json
import shutil
from pathlib import Path

import pytest

import transom
from tests.engine.test_cli import MODEL, run

FLAGS = ["--model", MODEL, "--temperature", 2, "--seed", 3, "--max-tokens", 9, "--ignore-eos", "--dtype", "float32"]
JOB = ["generate", "--input", "in.jsonl", "--output", "out.jsonl", *FLAGS]


@pytest.fixture(autouse=True)
def _in_a_folder_with_prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.jsonl").write_text(
        "".join(json.dumps({"id": i, "prompt": "a b " * (1 + i % 3)}) + "\n" for i in range(12))
    )


def records(name="out.jsonl"):
    found = [json.loads(line) for line in Path(name).read_text(encoding="utf-8").splitlines()]
    assert len({record["line"] for record in found}) == len(found)
    return {record["line"]: record for record in found}


def answers(name="out.jsonl"):
    return {line: (record["id"], record["outputs"][0]["token_ids"]) for line, record in records(name).items()}


def test_a_bad_line_is_reported_and_costs_no_other(capsys):
    lines = [
        '{"id": "é\u2028", "prompt": "a\u2028b", "extra": 1, "seed": 5}',
        "",
        '{"prompt": "a"',
        '{"id": 4, "messages": [{"role": "user", "content": "a"}], '
        '"sampling_params": {"n": 2, "logit_bias": {"5": 99}}}',
        '{"id": "\\ud800", "prompt": "\\ud800"}',
        '{"prompt_token_ids": [1, 9999]}',
        '{"text": "a"}',
        '{"prompt": "a", "sampling_params": {"heat": 1}}',
        '"a"',
    ]
    Path("in.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig") + b"\r\n\xff")
    status, out, err = run(capsys, *JOB)
    found = records()
    causes = {
        3: "not valid JSON",
        5: "surrogate",
        6: "outside the vocabulary",
        7: "exactly one",
        8: "heat",
        10: "UTF-8",
    }
    assert (status, out, sorted(found)) == (1, "", [1, *range(3, 11)])
    for (line, cause), message in zip(causes.items(), err.splitlines(), strict=False):
        assert cause in found[line]["error"]
        assert message == f"transom: line {line}: {found[line]['error']}"
    assert err.endswith('6 of 9 lines failed: see "error" in out.jsonl\n')
    params = transom.SamplingParams(temperature=2, seed=5, max_tokens=9, ignore_eos=True)
    assert (found[1]["id"], found[1]["text"]) == (
        "é\u2028",
        transom.LLM(MODEL, dtype="float32").generate("a\u2028b", params)[0].outputs[0].text,
    )
    assert [out["token_ids"] for out in found[4]["outputs"]] == [[5] * 9] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_plain_text_is_one_prompt_a_line(capsys, encoding):
    Path("in.txt").write_text('{"a\n\na b\na b', encoding=encoding)
    assert run(capsys, "generate", "--input", "in.txt", "--output", "out.jsonl", *FLAGS) == (0, "", "")
    found = answers()
    assert sorted(found) == [1, 3, 4]
    assert found[3] != found[4]


@pytest.mark.slow
def test_a_killed_job_resumes_to_the_same_results(capsys, python):
    assert run(capsys, *JOB)[0] == 0
    Path("out.jsonl").rename("whole.jsonl")
    killer = """
import os, signal, sys
from transom.engine import batch_output, cli
write = batch_output.OutputFile.write
def dying(self, *args):
    write(self, *args)
    if len(self.failed) == 5:
        self._file.truncate(self._file.tell() - 30)
        os.kill(os.getpid(), signal.SIGKILL)
batch_output.OutputFile.write = dying
cli.main(sys.argv[1:])
"""
    assert python("-c", killer, *JOB, "--max-num-seqs", 1).returncode == -9
    kept = Path("out.jsonl").read_bytes().rpartition(b"\n")[0]
    assert run(capsys, *JOB, "--resume") == (0, "", "")
    assert (kept.count(b"\n"), Path("out.jsonl").read_bytes().startswith(kept)) == (3, True)
    assert answers() == answers("whole.jsonl")


def test_an_output_is_changed_only_by_resuming_its_own_job(capsys):
    assert run(capsys, *JOB)[0] == 0
    whole = Path("out.jsonl").read_bytes()
    Path("other.jsonl").write_text('"a"\n')
    for content, flags, cause in [
        (whole, [], "already exists: pass --resume"),
        (whole[:-9], ["--resume", "--top-k", 3], "other settings"),
        (whole[:-9], ["--resume", "--input", "other.jsonl"], "for another input"),
        (whole.replace(b'"format_version": 1', b'"format_version": 2'), ["--resume"], "unknown format"),
        (b"my notes", ["--resume"], "line 1 is not a result"),
    ]:
        Path("out.jsonl").write_bytes(content)
        status, _, err = run(capsys, *JOB, *flags)
        assert (status, cause in err, err.count("\n"), Path("out.jsonl").read_bytes()) == (1, True, 1, content)


@pytest.mark.slow
def test_a_resumed_job_keeps_a_length_limit_that_came_from_memory(capsys):
    Path("in.jsonl").write_text('"a"\n"a"\n')
    assert run(capsys, *JOB, "--max-tokens", 40, "--page-size", 16, "--kv-cache-memory-bytes", 2048)[0] == 0
    whole = answers()
    Path("out.jsonl").write_bytes(Path("out.jsonl").read_bytes()[:-9])
    assert run(capsys, *JOB, "--max-tokens", 40, "--resume")[0] == 0
    assert answers() == whole
    assert len(whole[2][1]) < 16


def test_a_job_that_cannot_start_leaves_no_output(capsys):
    assert run(capsys, *JOB, "--model", "./nowhere")[0] == 1
    assert not Path("out.jsonl").exists()


def test_a_full_disk_is_one_line_and_loses_no_result(capsys, monkeypatch):
    class SmallDisk(io.FileIO):
        def write(self, data):
            if self.tell() >= 1500:
                raise OSError(errno.ENOSPC, "No space left")
            return super().write(data[: 1500 - self.tell()])

    assert run(capsys, *JOB, "--output", "whole.jsonl")[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda path, mode, **_: SmallDisk(path, mode))
        status, _, err = run(capsys, *JOB)
    assert (status, err) == (1, "transom: error: cannot write out.jsonl: No space left; --resume continues from here\n")
    assert Path("out.jsonl").stat().st_size == 1500
    assert run(capsys, *JOB, "--resume")[0] == 0
    assert answers() == answers("whole.jsonl")


def test_an_output_of_format_1_resumes(capsys):
    shutil.copytree(Path(__file__).parent / "fixtures" / "job_format_1", ".", dirs_exist_ok=True)
    shutil.copytree(MODEL, "model")
    stored = answers()
    Path("out.jsonl").write_bytes(Path("out.jsonl").read_bytes()[:-9])
    assert run(capsys, *JOB, "--model", "model", "--resume") == (0, "", "")
    assert answers() == stored
