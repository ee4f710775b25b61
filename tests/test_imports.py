"""No file imports itself back, counting imports inside functions and those for types."""

from graphlib import TopologicalSorter

import grimp

DISPLAYS = "dsv4_mlx.explore.display"


def test_no_file_imports_itself_back_but_through_the_notebook_displays():
    graph = grimp.build_graph("dsv4_mlx", cache_dir=None)
    imports = {
        module: graph.find_modules_directly_imported_by(module) - {DISPLAYS}
        for module in graph.modules
    }
    # It raises CycleError, which lists the files of the cycle.
    assert len(list(TopologicalSorter(imports).static_order())) == len(graph.modules) > 100
