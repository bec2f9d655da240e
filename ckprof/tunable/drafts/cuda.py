"""Drafts the description of a CUDA kernel or launcher, from its parameters and its own launch."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ckprof.compilers.constants import literals_of
from ckprof.tunable.drafts import c_text
from ckprof.tunable.drafts.draft import Draft, fit_name, literal
from ckprof.tunable.drafts.expressions import number, rewritten
from ckprof.tunable.functions import TENSOR, Function, code_of, listed

_NUMPY = {"fp16": "float16", "fp64": "float64"}
_THREADS = re.compile(r"(?i)block_?(size|dim)|(n|num_?)?threads(_?per_?block)?|tpb")
_OUTPUT = re.compile(r"(?i)[cdoy]|\w*(out|result|dst|dest)\w*")
_TUNABLE = re.compile(
    r"(?i).*(tile|block|thread|unroll|stage|vec|items|pad|coarse|chunk).*|[BTW][MNK]|(num_)?warps"
)


def default_entry(source: Path, functions: Sequence[Function]) -> Function:
    """Returns the last, or its kernel if it only launches one, since that needs no GPU to check."""
    *others, last = functions
    launched = [each for each in others if each.is_kernel and c_text.launches(last.text, each)]
    if len(launched) == 1 and last.text.count("<<<") == 1 and not last.takes_tensors:
        launch = draft_cuda(source, "", launched[0], ()).launch
        return last if None in launch.values() else launched[0]
    return last


def draft_cuda(source: Path, path: str, function: Function, others: Sequence[Function]) -> Draft:
    """`path` leads from the draft to the source."""
    draft = Draft(literal(path), function.name)
    draft.remarks += (
        f"Also in the file: the {'kernel' if x.is_kernel else 'launcher'} {x.name}" for x in others
    )
    _Drafter(draft, code_of(source), _headers_of(source), function, others).fill_in()
    return draft


def _headers_of(source: Path) -> str:
    names = re.findall(r'#\s*include\s*"(.+?)"', source.read_text("utf-8-sig", errors="replace"))
    return "\n".join(code_of(path) for name in names if (path := source.parent / name).is_file())


class _Drafter:
    def __init__(
        self, draft: Draft, code: str, headers: str, function: Function, others: Sequence[Function]
    ) -> None:
        self._kernels = [
            x for x in others if x.is_kernel and re.search(rf"\b{x.name}\b", function.text)
        ]
        self._draft, self._code, self._function = draft, code, function
        self._launch = next(reversed(c_text.launches(code, function)), None)
        self._meanings = c_text.aliases(f"{code}\n{headers}")
        before = self._launch.before if self._launch else ""
        statements = re.findall(r"\bconst(?:expr)?\b[^;(){}]*=[^;]*;", f"{headers}\n{code}")
        constants = c_text.variables("".join(statements))
        constants = {k: x for k, x in constants.items() if not re.search(r"[a-z]\w*[.(\[]", x)}
        self._values = self._meanings | constants | c_text.variables(before.partition("{")[2])
        self._definitions = {
            k: c_text.as_python(x, self._meanings) for k, x in self._values.items()
        }
        self._names: dict[str, str] = {}  # of fields and parameters, by the launch's own words
        self._runtime: list[str] = []

    def fill_in(self) -> None:
        draft, function = self._draft, self._function
        entry = function.name + self._template()
        draft.keywords["entry" if function.is_kernel else "host"] = entry
        self._constants()
        passed = self._launch.arguments if self._launch else []
        for place, (c_name, c_type) in enumerate(_named(function.parameters)):
            self._argument(c_name, c_type, "".join(passed[place : place + 1]))
        for name in _returned(function) if function.takes_tensors else ():
            draft.arguments.append(
                f'"{name}": Out({self._dtype_of_tensor(name)}, ...),  # returned'
            )
        if function.is_kernel:
            configuration = self._launch.configuration if self._launch else []
            grid, block, shared, *_ = [*configuration, "", "", ""]
            block_size = self._expression(block, is_block=True)  # whose variables the grid uses
            draft.launch = {"grid": self._expression(grid), "block": block_size}
            if shared not in ("", "0"):
                draft.launch["shared_bytes"] = self._expression(shared)
        if self._runtime:
            draft.keywords["runtime"] = self._runtime

    def _template(self) -> str:
        """Makes a parameter of each number among the template's, and returns its arguments."""
        given, items = self._launch.template if self._launch else [], []
        for place, parameter in enumerate(self._function.template_parameters):
            ((c_name, c_type),), default = _named([parameter]), parameter.partition("=")[2].strip()
            value, name = (given[place:] or [default])[0], fit_name(c_name, is_field=True)
            if re.search("typename|class", c_type):
                value = value or self._deduced(c_name)
                known = c_text.dtype_of(c_text.resolved(value, self._meanings))
                items.append(self._meanings.setdefault(c_name, value if known else "float"))
                continue
            if "bool" in c_type:
                self._draft.params[name] = [value if value in ("true", "false") else "false"]
            elif _TUNABLE.fullmatch(name) or _TUNABLE.fullmatch(value):
                self._vary(name, self._number(value) or 32)
            else:
                self._draft.params[name] = [self._number(value) or 1]
            if value.isidentifier():
                self._names[value] = name
            items.append(f"{{{name}}}")
        return f"<{', '.join(items)}>" if items else ""

    def _deduced(self, type_name: str) -> str:
        """Returns the type that the launch's pointers give a template's parameter."""
        launch = self._launch
        pairs = zip(self._function.parameters, launch.arguments, strict=False) if launch else ()
        for parameter, passed in pairs:
            declared = rf"(\w+)\s*\*[\w\s,*]*?\b{re.escape(passed)}\b"
            found = re.search(declared, launch.before) if launch else None
            if found and re.search(rf"\b{type_name}\b", parameter):
                return found[1]
        return ""

    def _constants(self) -> None:
        """Makes a parameter of each constant that the kernel uses and that looks tunable."""
        texts = " ".join(each.text for each in (self._function, *self._kernels))
        words, waiting = dict[str, None](), re.findall(r"\w+", texts)
        for word in waiting:  # which grows with the words of their definitions
            if word not in words:
                words[word] = None
                waiting += re.findall(r"\w+", self._values.get(word, ""))
        template = [name for name, _ in _named(self._function.template_parameters)]
        for name in words:
            is_free = name in self._values and name not in template and name[0].isalpha()
            if is_free and _TUNABLE.fullmatch(name) and (value := self._constant(name)):
                self._vary(name, value)
                self._names[name] = name

    def _constant(self, name: str) -> int | None:
        """Returns its value, if it is a literal that ckprof can replace."""
        text = c_text.as_python(self._values[name], {}).strip("() ")
        is_constant = name in self._meanings or literals_of(name, self._code)
        return int(text) if is_constant and text.isdecimal() else None

    def _argument(self, c_name: str, declared: str, passed: str) -> None:
        draft, c_type = self._draft, c_text.resolved(declared, self._meanings)
        is_tensor = bool(TENSOR.search(c_type))
        is_pointer, dtype = "*" in c_type or "[" in c_type, c_text.dtype_of(c_type)
        name, value = fit_name(c_name, is_field=not (is_pointer or is_tensor)), "..."
        if is_tensor:
            role = "In" if _returned(self._function) else self._role_of_tensor(c_name)
            value = f"{role}({self._dtype_of_tensor(c_name)}, ...)"
            draft.inputs += [name] if role != "Out" else []
        elif is_pointer:
            is_const = re.match(r"[^*]*\bconst\b", c_type)
            role = "In" if is_const else c_text.role_of(c_name, self._function.text)
            value = f"{role}({literal(dtype) if dtype else '...'}, ...)"
            draft.inputs += [name] if role != "Out" else []
        elif "cudaStream_t" in c_type:
            value = "None"
        elif dtype and dtype != "bf16":
            own = self._names.get(passed, name)
            if own in draft.fields | draft.params:
                pass
            elif _THREADS.fullmatch(name):
                self._vary(name, self._number(passed) or 256)
                self._runtime.append(name)
            elif dtype == "bool" or "fp" in dtype:
                draft.fields[name] = False if dtype == "bool" else 1.0
            else:
                draft.fields[name] = self._number(passed) or 1024
            if passed and not passed.isdecimal():
                self._names.setdefault(c_text.as_python(passed, self._meanings), own)
            is_plain = dtype in ("int32", "fp32", "bool")
            value = own if is_plain else f"np.{_NUMPY.get(dtype, dtype)}({own})"
        comment = f"  # {declared}" if "..." in value else ""
        draft.arguments.append(f'"{name}": {value},{comment}')

    def _dtype_of_tensor(self, name: str) -> str:
        """Returns the type that its `data_ptr` is read as, or else fp32, as a literal."""
        word = re.escape(name)
        uses = rf"\b{word}\.\w*data_ptr<(.+?)>|(\w+) ?\*\s*[>)]\s*\(?\s*{word}\.\w*data_ptr"
        found = re.search(uses, self._function.text)
        c_type = c_text.resolved(found[1] or found[2], self._meanings) if found else ""
        return literal(c_text.dtype_of(c_type) or "fp32")

    def _role_of_tensor(self, name: str) -> str:
        """Returns the role of the kernel's parameter that it is passed as, or else its name's."""
        for kernel in self._kernels:
            for launch in c_text.launches(self._function.text, kernel):
                for (own, _), passed in zip(
                    _named(kernel.parameters), launch.arguments, strict=False
                ):
                    if re.search(rf"\b{re.escape(name)}\.\w*(data_ptr|accessor)", passed):
                        return c_text.role_of(own, kernel.text)
        return "Out" if _OUTPUT.fullmatch(name) else "In"

    def _expression(self, text: str, *, is_block: bool = False) -> str | None:
        """A block's size that the kernel does not name becomes a parameter of the launch alone."""

        def known(word: str) -> str | None:
            is_new = word not in self._names and _THREADS.fullmatch(word) and is_block
            if is_new and "dim3" not in self._values.get(word, ""):
                self._vary(word, self._number(word) or 256)
                self._runtime.append(word)
                self._names[word] = word
            return self._names.get(word)

        return rewritten(c_text.as_python(text, self._meanings), self._definitions, known)

    def _number(self, text: str) -> int | None:
        return number(c_text.as_python(text, self._meanings), self._definitions)

    def _vary(self, name: str, value: int) -> None:
        self._draft.vary(name, value, most=1024)


def _returned(function: Function) -> list[str]:
    """Returns names for the new tensors that it returns."""
    if not TENSOR.search(function.text.partition(function.name)[0]):
        return []
    value = re.findall(r"\breturn\s*(?:std::make_tuple)?[\s({]*([^;]*)", function.text)[-1:]
    items = listed("".join(value))
    names = [x if x.isidentifier() else f"result{i or ''}" for i, x in enumerate(items)]
    given = dict(_named(function.parameters))
    return [fit_name(name, is_field=False) for name in names if name not in given]


def _named(parameters: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields each parameter's name and type."""
    for place, parameter in enumerate(parameters, 1):
        parameter = parameter.partition("=")[0].strip()
        found = re.fullmatch(r"(.*[\s*&])(_*[A-Za-z]\w*) ?(\[.*)?", parameter, re.ASCII)
        if found and found[2] != "__restrict__":
            yield found[2], found[1].strip() + (found[3] or "")
        else:
            yield f"argument{place}", parameter
