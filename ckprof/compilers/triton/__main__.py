"""One of the processes in which Triton compiles."""

import pickle

from ckprof.child import parent
from ckprof.compilers.triton.internals import compiler
from ckprof.core.errors import InstanceError

if __name__ == "__main__":
    receive, send = parent()
    while True:
        function, example, arch = receive()
        try:
            send(compiler.compiled(function, pickle.loads(example), arch))
        except InstanceError as error:
            send((error.status, str(error)))
