"""Notices the usual slips of data-parallel training, which no single rank can see.

    rank:      rank_observer -> rank_training, rank_loading, rank_files     what happened, as `Observation`s
    notebook:  adviser -> slips                                             what follows from comparing them

The ranks send their observations to the notebook and never to each other, so no collective is added to the user's.
A false alarm is worse than a miss: where two programs would look alike and one of them is right, nothing is said.
"""
