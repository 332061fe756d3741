import pytest

from queueledger.domain.queues.references import QueueRef, is_shortened_leaf, mirror_name

LONG = "a-very-long-name." * 5 + "end"


@pytest.mark.parametrize(
    ("reference", "queue"),
    [
        ("research", "research"),
        ("", "default"),
        ("namespace/train", "vision/train"),
        ("nq.vision.train.v2", "vision/train.v2"),
        ("nq.speech.train", "nq.speech.train"),
        (mirror_name("vision", LONG), f"vision/{LONG}"),
    ],
)
def test_a_reference_gets_the_ledgers_name(reference, queue):
    assert str(QueueRef.from_workload("vision", reference, ["train", LONG])) == queue


def test_a_shortened_name_fits_a_label_and_no_chosen_name_can_equal_it():
    shortened = mirror_name("vision", LONG)
    assert len(shortened) == 63
    assert is_shortened_leaf(shortened)
    assert not is_shortened_leaf(mirror_name("vision", "x" * 53))
    assert shortened != mirror_name("vision", f"{LONG}2")


SHORTENED = QueueRef("vision", "t" * 60)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("vision/team", "vision/team"),
        ("namespace/team", "vision/team"),
        ("nq.vision.team", "vision/team"),
        ("nqp.vision.team.a", "vision/team.a"),
        (mirror_name(*SHORTENED), str(SHORTENED)),
        ("cluster/research", "research"),
        ("research", "research"),
        ("(none)", "(none)"),
    ],
)
def test_a_user_may_give_any_spelling(text, name):
    assert str(QueueRef.from_user(text, "vision", [SHORTENED])) == name
