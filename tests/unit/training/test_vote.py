"""A rank that leaves the loop alone learns so, though the next never comes to a vote."""

import pytest

from closeranks.training.vote import Ballot, DisagreementError, VoteFlags, VoteKind, announce, vote


class Wire:
    """Rank 1 of two hears what rank 0 has said."""

    def __init__(self, *ballots):
        self.messages = []
        for ballot in ballots:
            announce(self, 0, 2, ballot)  # A ballot's first round sends the same bytes.
        self.send = lambda *_: None

    def send(self, rank, lane, data):
        self.messages.append(data)

    def receive_into(self, rank, lane, data):
        data[:] = self.messages.pop(0)


@pytest.mark.parametrize("kind", [VoteKind.COMMIT, VoteKind.CLOSE])
def test_a_rank_whose_data_has_begun_again_learns_it_without_a_vote_of_the_other(kind):
    wire = Wire(Ballot(VoteKind.ENTER, 3, 0, 0))
    assert vote(wire, 1, 2, Ballot(kind, 3, 0, 1), 0) == VoteFlags.DATA_DIFFERS


@pytest.mark.parametrize("data", [None, 4])
def test_a_lone_break_is_named(data):
    with pytest.raises(DisagreementError, match="has left the loop after 3 steps, while rank 0 runs step 3"):
        vote(Wire(Ballot(VoteKind.ENTER, 3, 0, data)), 1, 2, Ballot(VoteKind.CLOSE, 3, 0, data), 0)


@pytest.mark.parametrize(("theirs", "ours"), [(None, None), (None, 2), (2, None), (2, 2)])
def test_a_commit_passes_over_the_announcement(theirs, ours):
    wire = Wire(Ballot(VoteKind.ENTER, 3, 0, theirs), Ballot(VoteKind.COMMIT, 3, 0, theirs))
    assert vote(wire, 1, 2, Ballot(VoteKind.COMMIT, 3, 0, ours), VoteFlags.STOP) == VoteFlags.STOP
    assert not wire.messages


def test_all_ranks_may_break_where_the_shortest_stream_ends():
    assert vote(Wire(Ballot(VoteKind.CLOSE, 3)), 1, 2, Ballot(VoteKind.CLOSE, 3, 0, 1), 0) == 0
