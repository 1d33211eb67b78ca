import math

import numpy as np
import pytest

from flawline.core.drift import BASELINE_FRAMES, DriftMonitor, DriftReference, Observation


def make_observations(count, seed, light=1.0, sharpness=0.45, feature_shift=0.0, spread=1.0):
    rng = np.random.default_rng(seed)
    return [
        Observation(
            light * (120 + spread * rng.normal(0, 20)),
            sharpness + spread * rng.normal(0, 0.02),
            np.float32(1 + feature_shift + spread * rng.normal(0, 0.1, 24)),
        )
        for _ in range(count)
    ]


REFERENCE = DriftReference.from_observations(make_observations(300, 0), reject_rate=0.05)


def collect_alarms(monitor, observations, rejected=lambda index: False):
    alarms = []
    for index, observation in enumerate(observations):
        monitor.add_observation(observation)
        monitor.add_verdict(rejected(index))
        alarms.append(monitor.describe_alarm())
    return alarms


def test_frames_like_the_data_raise_no_alarm():
    assert not any(collect_alarms(DriftMonitor(REFERENCE), make_observations(5000, 1), lambda index: index % 20 == 0))


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"light": 0.6}, "brightness: "),
        ({"light": 1.7}, "brightness: "),
        ({"sharpness": 0.35}, "sharpness: 0.3"),
        ({"feature_shift": 0.3}, "features: distance"),
    ],
)
def test_alarm_names_the_statistic_and_clears(change, expected_message):
    monitor = DriftMonitor(REFERENCE)
    alarms = collect_alarms(monitor, make_observations(30, 1, **change))
    assert alarms[3] is None and alarms[-1].startswith(expected_message) and ";" not in alarms[-1]
    assert sum(level >= 1 for level in monitor.get_levels().values()) == 1
    assert collect_alarms(monitor, make_observations(40, 2))[-1] is None


def test_similar_frames_count_for_less_than_independent_ones():
    independent = [item._replace(brightness=60) for item in make_observations(15, 1)]
    assert collect_alarms(DriftMonitor(REFERENCE), independent)[6]
    alarms = collect_alarms(DriftMonitor(REFERENCE), independent[:1] * 30)
    assert alarms[14] is None and alarms[-1]


def test_batch_like_one_of_the_data_raises_no_alarm():
    batch = make_observations(300, 1, light=1.7, spread=0.2)
    reference = DriftReference.from_observations(make_observations(990, 0) + batch[:8])
    assert not any(collect_alarms(DriftMonitor(reference), batch))


def test_data_that_hardly_varies_tolerates_small_changes():
    monitor = DriftMonitor(DriftReference.from_observations(make_observations(100, 0, spread=0.001)))
    assert not any(collect_alarms(monitor, make_observations(200, 1, light=1.05, feature_shift=0.015, spread=0.001)))
    assert monitor.add_observation(make_observations(1, 1, feature_shift=0.1)[0]) is None
    assert "far outside the data" in monitor.add_observation(make_observations(1, 1, feature_shift=1)[0])


def test_reject_rate_is_compared_with_the_data_or_a_lower_start():
    alarms = collect_alarms(DriftMonitor(REFERENCE), make_observations(60, 1), lambda index: index % 2)
    assert alarms[-1] == "reject rate: 50%, against 5% in the data"
    reference = DriftReference.from_observations(make_observations(100, 0), reject_rate=0.95)
    assert not any(collect_alarms(DriftMonitor(reference), make_observations(300, 1), lambda index: True))
    alarms = collect_alarms(DriftMonitor(reference), make_observations(230, 1), lambda index: index >= BASELINE_FRAMES)
    assert alarms[-1] == "reject rate: 100%, against 0% in the first 200 frames"


def test_first_frames_are_the_reference_without_one():
    monitor = DriftMonitor(None)
    for observation in make_observations(20, 3, light=0.01):
        monitor.add_observation(observation, is_refused=True)
    first = [item._replace(sharpness=math.nan) for item in make_observations(BASELINE_FRAMES + 100, 1, light=0.5)]
    assert not any(collect_alarms(monitor, first))
    assert "in the first 200 frames (+" in collect_alarms(monitor, make_observations(20, 2))[-1]
    assert "frames (-" in collect_alarms(monitor, make_observations(40, 2, light=0.2))[-1]
