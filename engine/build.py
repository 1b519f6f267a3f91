"""The one set-up path: from a model and options to what a step needs, and from there to a running engine.

`LLM`, `transom.generate` and the command line all start with `plan_step`. Only `LLM` goes on to `build_engine`.
"""

import copy
import dataclasses
import functools
import logging
import os
from collections.abc import Sequence
from typing import Any

import jax

from transom.engine.api.checks import check_flag, check_int
from transom.engine.api.config import AttentionOptions, Limits, SizeOptions
from transom.engine.api.messages import Core
from transom.engine.api.sampling_params import PROBE_PARAMS
from transom.engine.api.seeds import check_seed
from transom.engine.core import EngineCore
from transom.engine.forward.plan import AttentionPlan, plan_attention
from transom.engine.forward.step import StepConfig
from transom.engine.frontend import multihost
from transom.engine.frontend.input_processor import InputProcessor
from transom.engine.replicas import processes
from transom.engine.replicas.router import Router
from transom.engine.runner.compilation.compiler import Compiler
from transom.engine.runner.compilation.policy import compiles_in_background
from transom.engine.runner.devices import Devices
from transom.engine.runner.loras import NamedLoRAs
from transom.engine.runner.model_runner import ModelRunner
from transom.engine.runner.planner import LimitsPlanner
from transom.engine.runner.programs import Modules, Programs
from transom.engine.runner.threads import ThreadPool
from transom.engine.runner.weights import ModelSource
from transom.engine.sampling.generation_config import GenerationConfig
from transom.engine.sampling.sampler import is_processed
from transom.engine.scheduling.kv_manager import KVManager
from transom.engine.scheduling.scheduler import Scheduler
from transom.engine.speculative.proposer import Proposer, bind_proposer, proposer_spec
from transom.engine.speculative.tree import Tree
from transom.engine.text.tokenizer import configured_eos_ids, open_tokenizer
from transom.engine.text.tokenizer_loading import with_chat_template
from transom.models import CausalLM
from transom.models.causal_lm import model_spec
from transom.models.invariance import not_covered
from transom.models.params import parameters
from transom.models.side_files import CONFIG
from transom.models.spec import ModelSpec
from transom.pallas_kernels.attention import check as attention_check
from transom.pallas_kernels.moe import check as moe_check
from transom.pallas_kernels.moe.api import MOE
from transom.pallas_kernels.paged import sm90_obstacle
from transom.pallas_kernels.ssm import api as ssm
from transom.pallas_kernels.target import Target, host_device
from transom.pallas_kernels.training_attention import paged

logger = logging.getLogger("transom")


def plan_step(
    model: CausalLM,
    proposer: Proposer | None,
    device: Any,
    options: AttentionOptions,
    *,
    length: int | None = None,
    logprobs_mode: str = "raw_logprobs",
    sharded: bool = False,
    tensor_parallel_size: int = 1,
    lora_rank: int = 0,
) -> StepConfig:
    """Resolves the target, the KV layout and the kernels. It reads no weights, so the modules may hold shapes.

    `proposer` is one that `bind_proposer` returned, and `length` is the longest sequence, if the caller named one.
    """
    target = Target.of(device, options.attention_backend, sharded=sharded)
    draft = proposer_spec(model, proposer) if proposer else None
    plan = functools.partial(plan_attention, length=length, draft=draft, tensor_parallel_size=tensor_parallel_size)
    attention = plan(model, target, options)
    checked = _checked_target(attention, [model_spec(model), *([draft] if draft else [])], device)
    if checked.portable_failure:
        attention = plan(model, checked, options)
    if attention.target.batch_invariant:
        _check_invariant_kernels(attention, proposer)
    return StepConfig(
        attention=attention,
        processed=is_processed(logprobs_mode),
        taps=tuple(proposer.taps) if proposer else (),
        bans=GenerationConfig(model._side_files).bans(model.vocab_size),
        lora_rank=lora_rank,
    )


def _checked_target(plan: AttentionPlan, specs: list[ModelSpec], device: Any) -> Target:
    """Returns the plan's target, after the first-use check of each portable kernel that it would run."""
    problems = plan.problems + (plan.for_draft.problems if plan.for_draft else ())
    experts = [problem for spec in specs for operation, problem in spec.operations if operation is MOE]
    target = attention_check.checked(plan.target, device, problems)
    return ssm.checked(moe_check.checked(target, device, experts), device, plan.layout.states)


def _check_invariant_kernels(plan: AttentionPlan, proposer: Proposer | None) -> None:
    """Refuses what would keep a step from the training pass's arithmetic, which uses Hopper's kernels if it can."""
    usual = dataclasses.replace(plan.target, backend="auto")
    if plan.target.backend in ("portable", "xla") and usual.sm90_obstacle is None:
        raise not_covered(f'attention_backend="{plan.target.backend}" on Hopper', "the training pass uses its kernels")
    for problem, choice in zip(plan.problems, plan.choices, strict=True):
        in_training = dataclasses.replace(problem, page_size=paged.PAGE_SIZE)
        if choice.backend != "mosaic" and not sm90_obstacle(in_training, usual):
            raise not_covered(f"page_size={problem.page_size} on Hopper", "its kernel needs a multiple of 16")
        if choice.backend == "mosaic" and proposer and Tree(tuple(proposer.parents)).branches:
            raise not_covered("a draft tree that branches, on Hopper", "its kernel sums keys in their stored order")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The options of `LLM` that do not concern loading. `LLM` describes each."""

    attention: AttentionOptions
    sizes: SizeOptions
    chat_template: str | os.PathLike[str] | None
    speculative: Proposer | None
    enable_prefix_caching: bool | None
    logprobs_mode: str
    seed: int | jax.Array | None
    max_loras: int
    max_lora_rank: int | None


@dataclasses.dataclass
class Engine:
    """What a client needs to use an engine: the core, the maker of its requests, and the resolved settings."""

    core: Core
    replicas: list[EngineCore]  # Those of this process. If there are several, `core` routes to them.
    input_processor: InputProcessor
    generation_config: GenerationConfig
    step_config: StepConfig
    limits: Limits  # Of each replica.
    loras: NamedLoRAs


def build_engine(source: ModelSource, options: EngineOptions, others: Sequence[Devices], *, has_peers: bool) -> Engine:
    """Plans an engine, reads its weights and allocates its KV cache.

    Bad options are refused before the reading. Only a step that leaves the KV cache too little memory may show later.
    Each of `others` gets a replica with the same limits, and `has_peers` says that other processes have replicas too.
    """
    model = source.model
    devices = source.devices
    if options.chat_template is not None:
        model._side_files = with_chat_template(model._side_files, options.chat_template)
    seed = None if options.seed is None else check_seed("seed", options.seed)
    length = options.sizes.max_model_len
    with jax.set_mesh(None), jax.default_device(devices.local):
        proposer = bind_proposer(options.speculative, model)
    loras = NamedLoRAs(model, options.max_loras, options.max_lora_rank)
    config = plan_step(
        model,
        proposer,
        devices.local,
        options.attention,
        length=None if length is None else check_int("max_model_len", length, 2),
        logprobs_mode=options.logprobs_mode,
        sharded=devices.count > 1,
        tensor_parallel_size=devices.count,
        lora_rank=loras.rank,
    )
    asked = options.enable_prefix_caching
    prefix_caching = asked is None or check_flag("enable_prefix_caching", asked)
    eos_ids = configured_eos_ids(model._side_files)
    shapes = Modules(model, proposer, devices.describe(loras.bank))
    planner = LimitsPlanner(shapes, config, devices, options.sizes, others)
    if devices.spans_processes:
        settings = sorted(eos_ids), config.bans, config.layout, planner.limits, prefix_caching, config.processed
        multihost.check_same_engine(devices.exchange, _describe(shapes), settings)
        seed = multihost.common_seed(devices.exchange, seed)

    # Compiling, importing transformers and parsing a vocabulary take seconds, which pass while the weights are read.
    # The threads also keep the caller's JAX settings away, as when the core allocates again after `sleep`.
    with planner, ThreadPool(3) as threads:
        opening = threads.submit(open_tokenizer, model._side_files)
        if compiles_in_background(devices):  # The block table's programs would hold up the first token.
            threads.submit(lambda limits: KVManager(config.layout, limits, host_device()).flush(), planner.limits)
        with jax.set_mesh(None):  # The caller's mesh would become part of the engine's arrays.
            loaded = Modules(source.load(), proposer)
            compiler = planner.settle()
        limits = planner.limits
        if devices.spans_processes:
            multihost.check_same_engine(devices.exchange, _describe(shapes), limits)
        blueprint = compiler.programs.blueprint
        compilers = [compiler, *(Compiler(Programs(blueprint, each), compiler) for each in others)]
        tables = [loras.table, *(copy.copy(loras.table) for _ in others)]
        new_runner = functools.partial(ModelRunner, seeded=options.seed is not None, step_bytes=planner.step_bytes)
        schedulers = [threads.submit(Scheduler, config.layout, limits, host_device()).result() for _ in compilers]
        runners = [threads.submit(new_runner, loaded, *each).result() for each in zip(compilers, tables, strict=True)]
        tokenizer = opening.result()
    input_processor = InputProcessor(
        tokenizer,
        vocab_size=model.vocab_size,
        max_model_len=limits.max_model_len,
        eos_ids=tokenizer.eos_token_ids if tokenizer else eos_ids,
        seed=seed,
        prefix_caching=prefix_caching,
        banned=config.bans.always,
        banned_first=config.bans.first,
        processed_logprobs=config.processed,
        can_share=bool(limits.num_snapshots or not config.layout.states),
        speculates=proposer is not None,
        loras=loras.table,
    )
    if has_peers:
        multihost.check_same_engine(processes.all_gather, _describe(shapes), limits.max_model_len, config.processed)
        input_processor.reseed(multihost.common_seed(processes.all_gather, seed))
    cores = [EngineCore(*each, tokenizer, devices.exchange) for each in zip(schedulers, runners, strict=True)]
    core: Core = cores[0]
    if others:
        prompt = input_processor.prompts.read_prompt([0])
        core = Router(cores, limits, config.layout.page_size, lambda: input_processor.completion(prompt, PROBE_PARAMS))
    return Engine(core, cores, input_processor, GenerationConfig(model._side_files), config, limits, loras)


def _describe(modules: Modules) -> object:
    """Returns what the processes of a mesh must agree on about their model and proposer."""
    model, proposer, _ = modules
    leaves = [(name, leaf.shape, str(leaf.dtype)) for name, leaf in parameters(modules).items()]
    return model._side_files.get(CONFIG), leaves, proposer and (type(proposer).__name__, proposer.parents)
