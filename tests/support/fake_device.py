"""A stand-in for the runner, whose keys are hashes of all that a token saw. Any wrong page changes the answer."""

import copy
import dataclasses
import types

import numpy as np

from tests.support.probe import Call, allow_calls
from transom.engine.api.config import Limits, SpeculationLimits, StepKind
from transom.engine.api.loras import LoRATable
from transom.engine.core import EngineCore
from transom.engine.forward.inputs import FROM_STATE
from transom.engine.frontend.client import FutureClient
from transom.engine.frontend.input_processor import InputProcessor
from transom.engine.runner.packing.buckets import Bucket
from transom.engine.scheduling.scheduler import Scheduler
from transom.kvcache.layout import AttentionWindow, Geometry, KVLayout
from transom.pallas_kernels.target import host_device

PAGE_SIZE, VOCAB, EOS = 4, 29, 0


def key_of(weights, token, seen):
    return hash((weights, token, *map(tuple, seen)))


def in_view(position, reach):
    """Returns the earlier positions that a query sees."""
    return [p for p in range(position) if p < reach.sink_tokens or not reach.window or position - p < reach.window]


def expected_answer(weights, prompt, max_len, groups, recurrent=False):
    tokens, keys = list(prompt), []
    while len(tokens) < max_len and (len(tokens) == len(prompt) or tokens[-1] != EOS):
        for token in tokens[len(keys) :]:
            seen = [[keys[p] for p in in_view(len(keys), reach)] for reach in groups]
            keys.append(key_of(weights, token, [*seen, keys[-1:]] if recurrent else seen))
        tokens.append(keys[-1] % VOCAB)
    return tokens[len(prompt) :]


class FakeRunner:
    def __init__(self, layout, limits):
        self.layout, self.limits, self.buckets = layout, limits, Bucket.all(layout, limits)
        self.pool = np.full((limits.num_pages, PAGE_SIZE), -1)
        self.last_tokens = np.full(limits.max_num_seqs, -1)
        self.cached = np.zeros(limits.max_num_seqs, int)
        self.states = np.full(limits.num_states, -1)  # A recurrent state is the key of the latest token.
        self.stop_ids, self.halted = {}, {}
        self.weight_version = 0
        self.outruns_host = False
        self.loras, self.adapters = LoRATable(2), {}
        self.weights, self.batches, self.rng = 0, [], np.random.default_rng(0)

    def launch(self, batch):
        self.batches.append(batch)
        bucket = Bucket.holding(batch, self.buckets)
        step = bucket.unpack(*bucket.pack(batch, num_slots=self.limits.max_num_seqs, loras=self.loras))
        assert bucket.tokens <= self.limits.max_num_batched_tokens
        self.pool[batch.copies[1]] = self.pool[batch.copies[0]]
        for source, target in batch.state_copies:
            self.states[target] = self.states[source]
        for sequence in batch.starting:
            self.stop_ids[sequence.slot], self.halted[sequence.slot] = sequence.halting_ids, False
        results = []
        for row, slot in enumerate(step.slots[: len(batch.chunks)]):
            start, stop = step.cu_q_lens[row : row + 2]
            tokens = step.tokens[start:stop].tolist()
            length = step.lengths[row] - (stop - start)
            first = int(step.tokens[start if bucket.kind.takes_prompts else row])
            if first == FROM_STATE:
                length = self.cached[slot]
            drafts = bucket.kind is StepKind.VERIFY or (bucket.kind is StepKind.MIXED and FROM_STATE in tokens[1:])
            answers = drafts or bucket.kind is StepKind.DECODE
            if answers:
                count = self.gain(step, row, length, bucket.steps) if drafts else stop - start
                tokens = [first] + [FROM_STATE] * (count - 1)
            fed = []
            for i, token in enumerate(tokens):
                fed.append(self.feed(step, row, slot, token, length + i))
                ends_prompt = i + 1 == len(tokens) and step.following[row] == FROM_STATE
                is_kept = ends_prompt or answers
                self.halted[slot] |= is_kept and fed[-1][0] in self.stop_ids[slot]
            samples = [(*sample, self.weight_version) for sample in fed]
            results.append(samples if answers else samples[-1:])
            self.cached[slot] = length + len(tokens)
        drafted = np.zeros(len(results), int)
        return types.SimpleNamespace(
            batch=batch,
            read=lambda: results,
            has_ended=lambda: self.outruns_host,
            drafted=lambda: drafted,
            first_run=False,
            padded=False,
        )

    def redraw(self, launch, masks):
        return launch

    def gain(self, step, row, length, count):
        """Rounds of speculation leave junk in every place that they may use, and gain any number of tokens."""
        rounds = self.limits.speculation
        most = rounds.longest * count
        for position in range(length, length + most + rounds.scratch):
            self.pool.flat[[each[-1] for each in self.places(step, row, position)]] = -2
        return self.rng.integers(count, most + 1)

    def places(self, step, row, position):
        """Returns, for each group, the places in the KV cache that a query sees, and then that of its own key."""
        places = []
        for group, reach in enumerate(self.layout.groups):
            own = position - (step.lengths[row] - step.kv_lens[group, row])
            positions = np.array([*in_view(own, reach), own])
            pages = step.page_tables[group][row, positions // PAGE_SIZE]
            assert pages.min() >= 0
            places.append(pages * PAGE_SIZE + positions % PAGE_SIZE)
        return places

    def feed(self, step, row, slot, token, position):
        places = self.places(step, row, position)
        token = int(self.last_tokens[slot]) if token == FROM_STATE else token
        seen = [self.pool.flat[each[:-1]].tolist() for each in places]
        if self.layout.states:
            seen.append([int(self.states[slot])] if position else [])
        key = key_of(self.weights + self.adapters.get(step.lora_ids[row], 0), token, seen)
        if not self.halted[slot]:
            self.states[slot] = key
        self.pool.flat[[each[-1] for each in places]] = key
        self.last_tokens[slot] = key % VOCAB
        return key % VOCAB, 0.0, None

    def set_weights(self, arrays, *, block):
        [(_, self.weights)] = arrays
        self.weight_version += 1

    def set_lora(self, lora_id, leaves):
        """An adapter is a number that is added to the weights."""
        self.adapters[lora_id] = leaves

    def remember(self, sequences):
        pass

    def wake(self):
        pass

    def stop_warming_up(self):
        pass

    def free_kv_cache(self, keep_compiling=False):
        self.pool[...] = self.states[...] = -1


class FakeEngine:
    """The real input processor, core and scheduler, turned by hand. By default it has the fewest pages that fit."""

    def __init__(
        self,
        windows=(None,),
        *,
        chunk=16,
        steps=1,
        slots=4,
        max_len=48,
        pages=None,
        caching=True,
        sink_tokens=0,
        rounds=None,
        back_off=False,
        tokenizer=None,
        snapshots=0,
    ):
        layers = [AttentionWindow(window, sink_tokens) for window in windows]
        self.layout = KVLayout.plan([(each, Geometry(1, 1)) for each in layers], page_size=PAGE_SIZE, dtype=np.float32)
        if snapshots:
            self.layout = dataclasses.replace(self.layout, states=(None,))
        pages = pages or self.layout.sequence_pages(max_len, 2 * chunk)
        self.limits = Limits(
            max_model_len=max_len,
            max_num_seqs=slots,
            max_num_batched_tokens=chunk,
            num_pages=pages,
            decode_steps=steps,
            speculation=rounds and SpeculationLimits(*rounds, back_off, mixed_seqs=0 if rounds[2] else slots),
            num_snapshots=snapshots,
        )
        self.scheduler = Scheduler(self.layout, self.limits, host_device())
        self.runner = FakeRunner(self.layout, self.limits)
        self.core = EngineCore(self.scheduler, self.runner, tokenizer, all_gather=None)
        self.core._wake = lambda: None
        self.turn = self.core._turn
        allow_calls(self.core)
        self.client = FutureClient(self.core)
        self.input_processor = InputProcessor(
            tokenizer,
            vocab_size=VOCAB,
            max_model_len=max_len,
            eos_ids=frozenset([EOS]),
            seed=0,
            prefix_caching=caching,
            loras=self.runner.loras,
        )

    @property
    def has_unread_step(self):
        return self.core._unread is not None

    def submit(self, prompt, params, cache_salt=b""):
        inputs = self.input_processor
        return self.client.submit(inputs.completion(inputs.prompts.read_prompt(prompt), params, cache_salt))

    def control(self, command=None):
        """Queues a command, by default one that does nothing, without waiting for it."""
        self.core.control(self.core.outputs(lambda outputs: None), command or Call(work=lambda: None))

    def queued_sequences(self):
        """Returns the sequences of the requests that no turn has seen yet."""
        states = [state for item in self.core._inbox for state in item.work.values()]
        return [sequence for state in states for sequence in getattr(state, "sequences", ())]

    def copy_of_pool(self):
        """Returns a KV manager that can be flushed without helping the real one."""
        pool = copy.copy(self.scheduler.kv_manager)
        vars(pool).update({name: copy.deepcopy(getattr(pool, name)) for name in ("table", "prefixes", "_changes")})
        return pool

    def turn_if_busy(self):
        """Does what the engine's thread does between two looks for work, and returns whether there was any."""
        if has_work := self.core._has_work():
            self.core._turn_and_recover()
        return has_work

    def drain(self, turns=5000):
        """Turns the loop until it is idle. A livelock fails rather than hangs."""
        for _ in range(turns):
            self.turn()
            if not self.core._has_work():
                return
        raise AssertionError("the requests did not end")

    def run(self, prompt, params):
        future = self.submit(prompt, params)
        self.drain()
        return future.result(0)


def assert_no_page_is_lost(pool):
    """Checks that each page's reference count is exactly the rows that list it, plus the prefix cache."""
    pool.flush()
    rows = np.concatenate([np.ravel(pool.table.page_table(group)) for group in range(len(pool.table.windows))])
    expected = np.bincount(rows[rows >= 0], minlength=pool.table.num_pages) + pool.prefixes.cached
    np.testing.assert_array_equal(pool.table.owners, expected)
    assert pool.pages_in_use == len(set(rows[rows >= 0].tolist()))
    snapshot_rows = [*pool.snapshots._free, *pool.snapshots._rows.values()]
    assert sorted(snapshot_rows) == list(range(pool._limits.max_num_seqs, pool._limits.num_states))
