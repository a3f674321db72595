"""Jobs under torchrun."""

import json
from pathlib import Path

import torch

from running import ROOT, finish, start

# Several jobs in one pair of ranks, which spares them the imports. RANK becomes each one's number.
JOBS = """
import json, os, sys
if "plugins=" in sys.argv[2]:  # or a job on the CPU would start a process that has it
    os.environ["TRITON_INTERPRET"] = "1"
sys.path.insert(0, sys.argv[1])
from dataclasses import replace
from unittest.mock import patch
import gatefuse, torch
from gatefuse.models.states import tensors_of
from gatefuse.recipes import api, pretrain
from gatefuse.recipes.training import muon, state

class Replay:
    '''Stands in for the CUDA graphs of a step's passes on a CPU.'''
    def __init__(self, backward, examples, model):
        self.backward, self.model = backward, model
    def replay(self, inputs):
        self.model.zero_grad()
        return self.backward(*inputs)

class Call:
    def __init__(self, function):
        self.function = function
    def __call__(self, *inputs):
        return self.function(*inputs)

if "trainer.accelerator=cpu" in sys.argv[2]:
    state.StepGraphs, muon.CudaGraph = Replay, Call
def gathered(nested, gather=state.sharding.gathered):
    result = gather(nested)
    pairs = zip(tensors_of(nested), tensors_of(result))
    if any(type(own).__name__ == "DTensor" and not whole.is_meta for own, whole in pairs):
        print(f"rank {os.environ['RANK']} holds the whole state")
    return result

state.sharding.gathered = gathered
pretrain._show_sample, execute = lambda job: None, api.execute
for job in json.loads(sys.argv[2]):
    job = [each.replace("RANK", os.environ["RANK"]) for each in job]
    graphs = "cuda_graphs=true" in job
    with patch.object(api, "execute", lambda s: execute(replace(s, cuda_graphs=graphs))):
        try:
            gatefuse.run(*job)
        except gatefuse.UserError as error:
            print("refused:", error)
"""


# torchrun, from a process that has made the slow imports once for all of its forks.
FORKING = """
import sys
sys.path.insert(0, sys.argv[-2])
import gatefuse.recipes.training.loop, torch._dynamo, torch.distributed.run
torch.distributed.run.main(["--run-path", "--start-method=fork", *sys.argv[1:]])
"""


def on_ranks(jobs, ranks=2, folder=Path()):
    (folder / "jobs.py").write_text(JOBS)
    torchrun = (
        ("-m", "torch.distributed.run") if torch.cuda.is_available() else ("-P", "-c", FORKING)
    )
    options = ("--standalone", f"--nproc-per-node={ranks}", "--local-addr=localhost")
    script = (folder / "jobs.py", ROOT / "src", json.dumps(jobs))
    return finish(start(*torchrun, *options, *script))
