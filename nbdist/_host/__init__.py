"""The process that holds a named world's launcher, so that the ranks outlive any client.

    notebook, command or stand-in  <--- clients --->  host  <--- launcher --->  ranks
                                                       '--> mirror

The host decides nothing about the ranks. One client at a time is in charge, and has a whole session, whose launcher
passes each call on to the host's. The `mirror` notes what goes by, so that the next client can carry on from there.
"""
