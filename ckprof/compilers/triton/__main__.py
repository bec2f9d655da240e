"""One of the processes in which Triton compiles."""

import pickle

from ckprof.child import parent
from ckprof.compilers.triton import internals
from ckprof.core.errors import InstanceError

if __name__ == "__main__":
    receive, send = parent()
    while True:
        function, example, arch = receive()
        try:
            send(internals.compiled(function, pickle.loads(example), arch))
        except InstanceError as error:
            send((error.status, str(error)))
