"""Runs a file of prompts through an `LLM`, writing each result as it finishes."""

import dataclasses
import hashlib
import queue
import sys
from concurrent.futures import Future
from typing import Any

from tqdm.auto import tqdm

from transom.engine.batch_input import InputFile, params_of, prompt_of
from transom.engine.batch_output import OutputFile
from transom.engine.llm import LLM
from transom.engine.outputs import NOT_FINITE, RequestOutput
from transom.engine.sampling_params import SamplingParams


def run_batch(
    llm: LLM, source: InputFile, output: OutputFile, params: SamplingParams, *, chat: bool, in_flight: int
) -> None:
    """Answers every line that has no record yet. A bad line gets a record too, and a message."""
    finished: queue.SimpleQueue[Future[RequestOutput]] = queue.SimpleQueue()
    running: dict[Future[RequestOutput], tuple[int, Any]] = {}
    bar = tqdm(total=len(source.lines), initial=len(output.failed), unit="line", disable=not sys.stderr.isatty())

    def write(number: int, id: Any, fields: dict[str, Any]) -> None:
        output.write(number, id, fields)
        if "error" in fields:
            bar.write(f"transom: line {number}: {fields['error']}", file=sys.stderr)
        bar.update()

    def collect(leaving: int) -> None:
        while len(running) > leaving or not finished.empty():
            future = finished.get()
            write(*running.pop(future), _record(future.result()))

    with bar:
        for number in [number for number in source.lines if number not in output.failed]:
            fields: dict[str, Any] = {}
            try:
                fields = source.fields(number)
                future = llm.submit(prompt_of(fields, chat=chat), params_of(fields, _for_line(params, number)))
            except ValueError as error:
                write(number, fields.get("id"), {"error": " ".join(str(error).splitlines())})
                continue
            running[future] = number, fields.get("id")
            future.add_done_callback(finished.put)
            collect(leaving=in_flight)
        collect(leaving=0)


def _for_line(params: SamplingParams, number: int) -> SamplingParams:
    """Each line has a seed of its own, so equal prompts get different answers, and a resumed job the same ones."""
    if params.seed is None:
        return params
    digest = hashlib.sha256(b"%d %d" % (params.seed, number)).digest()
    return dataclasses.replace(params, seed=int.from_bytes(digest[:8], signed=True))


def _record(result: RequestOutput) -> dict[str, Any]:
    record = {"text": result.outputs[0].text, "outputs": [vars(each) for each in result.outputs]}
    return record | ({"error": NOT_FINITE} if any(each.finish_reason == "error" for each in result.outputs) else {})
