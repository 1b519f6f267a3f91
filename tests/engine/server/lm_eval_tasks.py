"""Runs four small tasks on each of lm-evaluation-harness's models: `lm_eval_tasks.py NAME=ARGUMENTS...`.

In the current folder, `NAME.json` gets the scores, and what the model said to each document.
"""

import json
import sys
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

# A sentence's beginning, its ending, and two wrong endings.
SENTENCES = [
    ("The capital of France is", "Paris", "Madrid", "a kind of cheese"),
    ("One, two, three, four,", "five, six", "nine", "zero, one"),
    ("Water freezes at zero degrees", "Celsius", "north", "of freedom"),
    ("The day after Monday is", "Tuesday", "Sunday", "April"),
    ("Bees collect nectar and turn it into", "honey", "steel", "café au lait"),
    ("A spider has this many legs:", "eight", "four", "two"),
    ("The opposite of hot is", "cold", "warm", "loud"),
    ("Seventeen times three equals", "51", "41", "20"),
    ("In Chinese, the word for world is", "世界", "你好", "mundo"),
    ("Thank you very", "much", "many", "few"),
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "endings", "doc_to_target": 0},
    "greedy": {"output_type": "loglikelihood", "doc_to_target": " {{endings[0]}}"},
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{start}} {{endings[0]}}.",
    },
    "written": {
        "output_type": "generate_until",
        "doc_to_target": " {{endings[0]}}",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 8, "do_sample": False},
    },
}


def main():
    lines = (json.dumps({"start": start, "endings": endings}) for start, *endings in SENTENCES)
    Path("sentences.jsonl").write_text("\n".join(lines))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "sentences.jsonl"}}, "test_split": "test"}
    for task, fields in TASKS.items():
        Path(f"{task}.yaml").write_text(json.dumps({"task": task, "doc_to_text": "{{start}}"} | data | fields))
    manager = TaskManager(include_path=str(Path.cwd()), include_defaults=False)
    for name, _, arguments in (each.partition("=") for each in sys.argv[1:]):
        options = {"tasks": list(TASKS), "task_manager": manager, "batch_size": 10, "bootstrap_iters": 0}
        found = lm_eval.simple_evaluate(name, arguments, device="cpu", **options)
        scores = {
            f"{task} {metric.removesuffix(',none')}": score
            for task in TASKS
            for metric, score in found["results"][task].items()
            if metric.endswith(",none") and "stderr" not in metric
        }
        said = {task: [sample["filtered_resps"] for sample in found["samples"][task]] for task in TASKS}
        Path(f"{name}.json").write_text(json.dumps([scores, said]))


if __name__ == "__main__":
    main()
