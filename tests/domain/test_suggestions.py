import pytest

from queueledger.domain.suggestions import closest, unknown_name

KNOWN = [
    *("acme", "vision", "spot", "cpu", "nvidia.com/gpu", "volcano.sh/gpu-memory"),
    *("NVIDIA-H100", "NVIDIA-A100", "vision/train"),
]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("acmee", "acme"),
        ("visoin", "vision"),
        ("Vision", "vision"),
        ("sopt", "spot"),
        ("gpu", "nvidia.com/gpu"),
        ("nvidia.com/gpus", "nvidia.com/gpu"),
        ("H100", "NVIDIA-H100"),
        ("train", "vision/train"),
        ("robotics", None),
        ("(", None),
    ],
)
def test_the_closest_name(name, meant):
    assert closest(name, KNOWN) == meant


def test_the_message_suggests_only_what_is_close():
    assert unknown_name("tenant", "acme", KNOWN) is None
    assert unknown_name("tenant", "acmee", KNOWN) == (
        'the tenant "acmee" is unknown; did you mean "acme"?'
    )
    assert unknown_name("tenant", "robotics", []) == 'the tenant "robotics" is unknown'
