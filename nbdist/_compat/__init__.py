"""Every private or version-dependent use of torch, IPython, cloudpickle and the training frameworks.

A new release of one of those can break nbdist only here. The files are named for what they reach into.
`recipes` tell how to pickle what plain pickle gets wrong, and `capabilities` what is lost if a private part is missing.
Stored pickles name the functions that recipes return, so those must keep their names and their modules.
"""
