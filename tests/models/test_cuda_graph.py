import pytest
import torch

from gatefuse.models.cuda_graph import CudaGraph, side_by_side


@pytest.mark.gpu
def test_lack_of_memory_in_a_branch_of_a_capture_is_raised_as_it_is():
    x, sizes = torch.ones(4, device="cuda"), [1, 2**45]
    graph = CudaGraph(lambda: side_by_side([lambda: x + 1, lambda: x.new_empty(sizes.pop(0))]))
    graph()
    with pytest.raises(torch.OutOfMemoryError):
        graph()
    later = CudaGraph(lambda: side_by_side([lambda: x + 1, lambda: x + 2]))
    assert [[part.sum().item() for part in later()] for _ in range(3)] == [[8, 12]] * 3
