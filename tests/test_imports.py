"""The order of the packages is a contract in pyproject.toml. This covers the files within them."""

from graphlib import TopologicalSorter

import grimp


def test_no_files_import_each_other_in_a_circle():
    """Imports within functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("rlkit", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "rlkit.run.directory" in imports["rlkit.run.context"]  # under TYPE_CHECKING
    TopologicalSorter(imports).prepare()  # its error names the files of a circle
