"""What was stored with the release fbeff9f."""

from pathlib import Path

from support import run_script

from nbdist._variables import lasting


def test_its_pickles_open_in_a_new_process(tmp_path):
    script = f"""
        import pickle
        old = pickle.load(open("{Path(__file__).parents[1] / "data/release-fbeff9f.pickle"}", "rb"))
        import nbdist
        assert old["functions"] == (nbdist.launch, nbdist.report, nbdist.sweep, nbdist.current, nbdist.distributed)
        print(old["status"].host, repr(old["refusal"].errors[0]), repr(old["bad"]), list(old["sweep"][0].results))
    """
    assert run_script(tmp_path, script).stdout == "node Refused('stopped') BadOption('bad') [1, 2]\n"


def test_its_sweeps_find_their_values_unchanged(main):
    main("import nbdist; sparse, columns = torch.eye(2).to_sparse(), np.asfortranarray(np.arange(6).reshape(2, 3))")
    main("plain = {'a': [torch.arange(4)], 'r': nbdist.report}\ndef f(): return sparse, columns, plain")
    stored = {"columns": "fc07c3df443b4c76", "plain": "6c203655292febc8", "sparse": "2e24b1c3312183c1"}
    assert lasting.of(main["f"]).prints.items() >= stored.items()
