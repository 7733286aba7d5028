"""ParallelConfig and ParallelState."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl.parallel import NamedSharding, ParallelConfig, ParallelState

CUBE = ParallelConfig(2, 2, 2, [4, 6])


def test_a_config_is_a_value():
    devices = [4, 6]
    config = ParallelConfig(2, 2, 2, devices)
    devices.clear()
    assert {config} == {CUBE}
    assert (config.world_size, config.is_tensor_parallel) == (8, True)


def test_factories():
    assert ParallelConfig.single(3) == ParallelConfig(1, 1, 1, [3])
    assert not ParallelConfig.single(3).is_tensor_parallel
    assert ParallelConfig.tensor_parallel(1, 0) == ParallelConfig(2, 1, 1, [1, 0])
    with pytest.raises(ValueError, match="at least one"):
        ParallelConfig.tensor_parallel()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((0, 1, 1, []), "tp_size"),
        ((1, 0, 1, [0]), "pp_size"),
        ((1, 1, 1.5, [0]), "dp_size"),
        ((2, 2, 1, [0, 1, 2, 3]), "devices"),
        ((1, 1, 1, None), "devices"),
        ((2, 1, 1, "01"), "devices must be integers"),
        ((2, 1, 1, ["a", -1]), "devices must be integers"),
    ],
)
def test_a_bad_config(arguments, words):
    with pytest.raises(ValueError, match=words):
        ParallelConfig(*arguments)


@pytest.mark.parametrize(
    ("coords", "message"),
    [
        ((4, 9, 9), "tpRank out of range: 4"),
        ((0, -1, 9), "ppRank out of range: -1"),
        ((0, 0, 2), "dpRank out of range: 2"),
    ],
)
def test_coordinates_are_checked_in_order(coords, message):
    with pytest.raises(ValueError, match=f"^{message}$"):
        ParallelState(CUBE, *coords)


def test_one_rank_s_view():
    state = ParallelState(CUBE, 1, 0, 1)
    assert (state.global_rank, state.device_index, state.tp_size) == (5, 6, 2)
    assert (state.is_tp_root, state.is_first_stage, state.is_last_stage) == (False, True, False)
    assert (state.group("dp"), state.group("tp", "pp")) == ([1, 5], [4, 5, 6, 7])
    assert ParallelState(CUBE, 0, 1).is_last_stage
    assert ParallelState(CUBE, 0) == ParallelState(CUBE, 0, 0, 0)
    with pytest.raises(AttributeError):
        state.tp_rank = 0


def test_the_current_state_belongs_to_a_thread():
    mine, theirs = ParallelState(CUBE, 0), ParallelState(CUBE, 1)
    for unbind in ParallelState.clear_current, lambda: ParallelState.set_current(None):
        ParallelState.set_current(mine)
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(ParallelState.current).result() is None
            thread.submit(ParallelState.set_current, theirs).result()
        assert ParallelState.current() is mine
        unbind()
        assert ParallelState.current() is None


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 4))
def test_states_are_views_of_one_sharding(tp, pp, dp):
    config = ParallelConfig(tp, pp, dp, range(tp))
    layout = np.arange(config.world_size).reshape(dp, pp, tp)
    assert config.sharding == NamedSharding(layout, ["dp", "pp", "tp"])
    for rank in range(config.world_size):
        state = ParallelState.of_rank(config, rank)
        assert rank == state.global_rank
        assert rank == (state.dp_rank * pp + state.pp_rank) * tp + state.tp_rank
