import ast
from collections import Counter
from pathlib import Path

import pipeline


def test_no_class_name_is_used_twice():
    trees = (ast.parse(file.read_text()) for file in Path(pipeline.__file__).parent.rglob("*.py"))
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
