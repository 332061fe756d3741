"""Every walk of a tree ends, whatever parents tenants have written."""

from queueledger.domain.queues.tree import tree_of_parents

TREE = tree_of_parents({"a": "root", "c": "a", "b": "a", "d": "b", "x": "y", "y": "x"})


def test_a_path_ends_at_a_missing_parent_or_before_it_repeats():
    assert TREE.path("d") == ["d", "b", "a", "root"]
    assert TREE.path("x") == ["x", "y"]


def test_a_subtree_is_depth_first_by_name():
    assert TREE.subtree("a") == ["a", "b", "d", "c"]
    assert list(TREE.depth_first(["x", "y"])) == [("x", 0), ("y", 1)]
