"""Executors, checkpoints and failures: no evaluation is lost or repeated."""

import json
import multiprocessing
import os
import shutil
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import gpytorch_bq as bq
from tests.helpers import local_cluster
from tests.integration.test_integrate import EXACT, UNIT, assert_honest, wave

pytestmark = pytest.mark.filterwarnings("ignore::gpytorch_bq.IntegrationWarning")
SPAWN = multiprocessing.get_context("spawn")


def check_executor(executor):
    result = bq.integrate(np.sin, UNIT, seed=0, executor=executor, as_numpy=True)
    assert result.success
    assert_honest(result, 1 - np.cos(1), 1e-3)
    # The order in which tasks finish changes nothing.
    assert result.integral == bq.integrate(np.sin, UNIT, seed=0, as_numpy=True).integral


def test_a_process_pool():
    with ProcessPoolExecutor(2, SPAWN) as executor:
        check_executor(executor)


def test_a_dask_cluster():
    with local_cluster() as client:
        check_executor(client.get_executor())


def logged_run(folder, die_at=None):
    def f(x):
        with (folder / "calls").open("a+") as log:
            log.seek(0)
            if len(log.readlines()) == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
            print(x.item(), file=log)
        return wave(x[None])

    return bq.integrate(f, UNIT, 0, 0, 30, 0, vectorized=False, checkpoint=folder / "run.jsonl")


def test_a_killed_run_resumes_without_repeating(tmp_path):
    process = SPAWN.Process(target=logged_run, args=(tmp_path, 5))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    with (tmp_path / "run.jsonl").open("a") as file:
        file.write('{"x": [0.12')
    for _ in range(2):
        result = logged_run(tmp_path)
        calls = (tmp_path / "calls").read_text().split()
        assert len(calls) == len(set(calls)) == result.nfev == 30
        assert_honest(result, EXACT, 1e-6)


def test_version_1_of_the_checkpoint_opens(tmp_path):
    path = shutil.copy(Path(__file__).with_name("checkpoint_v1.jsonl"), tmp_path)
    loop = bq.Integrator(bq.Box([0, 0], 1), checkpoint=path, x=[[0.5, 0.25], [1, 1]], y=[-3.5, 2])
    assert loop.x.tolist() == [[0.5, 0.25], [0.1, 1e-05], [1, 1]]
    assert loop.y.tolist() == [-3.5, 1e300, 2]
    assert bq.Integrator(bq.Box([0, 0], 1), checkpoint=path).y.equal(loop.y)


HEADER = {"format": "gpytorch_bq evaluations", "version": 1, "dim": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("my notes", "some other file"),
        (json.dumps(HEADER | {"version": 2}) + "\n", "newer version"),
        (json.dumps(HEADER | {"dim": 3}) + "\n", "3 dimension"),
        (json.dumps(HEADER) + "\nx\n", "Line 2.*damaged"),
    ],
)
def test_a_wrong_checkpoint_is_left_alone(content, message, tmp_path):
    (path := tmp_path / "file").write_text(content)
    with pytest.raises(ValueError, match=message):
        bq.integrate(pytest.fail, UNIT, checkpoint=path)
    assert path.read_text() == content


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        (OSError("disk"), bq.EvaluationError),
        (np.nan, bq.EvaluationError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failure_names_the_point_and_carries_the_rest(failure, expected):
    calls = []

    def f(x):
        calls.append(x)
        if len(calls) == 11 and isinstance(failure, BaseException):
            raise failure
        return failure if len(calls) == 11 else wave(x[None])

    with pytest.raises(expected) as caught:
        bq.integrate(f, UNIT, seed=0, vectorized=False)
    error = caught.value
    assert str(calls[10].tolist()) in str(error)
    assert error.point.equal(calls[10])
    assert error.x.equal(torch.stack(calls[:10]))
    result = bq.integrate(f, UNIT, seed=0, vectorized=False, x=error.x, y=error.y)
    assert result.nfev == len(calls) - 1
    assert_honest(result, EXACT, 1e-3)


def test_a_nan_in_a_batch_keeps_the_others():
    with pytest.raises(bq.EvaluationError, match="is nan") as caught:
        bq.integrate(lambda x: (x - 0.125).sqrt(), UNIT, seed=0)
    assert len(caught.value.y) == 7
    assert caught.value.point < 0.125


def test_values_of_the_wrong_shape_are_handed_back():
    with pytest.raises(bq.EvaluationError, match="one value per point") as caught:
        bq.integrate(lambda x: torch.cat([x, x], 1), UNIT, seed=0)
    assert caught.value.returned.shape == (8, 2)


def test_running_evaluations_are_awaited_after_a_failure():
    everyone, failed = threading.Barrier(8), threading.Event()

    def f(x):
        if everyone.wait() == 0:
            failed.set()
            raise OSError
        failed.wait()
        threading.Event().wait(0.05)
        return wave(x)

    with ThreadPoolExecutor(8) as executor, pytest.raises(bq.EvaluationError) as caught:
        bq.integrate(f, UNIT, seed=0, executor=executor)
    assert len(caught.value.y) == 7
