"""The two Python files of an app folder, which outlive the version that wrote them."""

import ast
import re
from pathlib import Path

from fade_flower.errors import FadeError

APP_FILES = ("server_app.py", "client_app.py")
# These never go, and importing them would take seconds.
AS_SHIPPED = re.compile(r"from fade_flower import shipped_(server|client)_app")


def check_imports(app: Path) -> None:
    """Refuse an app file that imports from this package what it does not have."""
    for file in filter(Path.is_file, (app / name for name in APP_FILES)):
        try:
            for line in map(ast.unparse, ast.parse(file.read_bytes(), file).body):
                if re.match(r"(from|import) fade_flower\b", line) and not AS_SHIPPED.fullmatch(
                    line
                ):
                    exec(line, {})
        except SyntaxError as error:
            raise FadeError(f"{file} is not valid Python: {error}.") from None
        except ImportError as error:
            raise FadeError(
                f"{file} needs what this version of fade-flower does not have: {error}.\n"
                f"Run `fade new` for a fresh folder, and copy its {' and '.join(APP_FILES)} here. "
                "Then repeat any edits of your own."
            ) from None
