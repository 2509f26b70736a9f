import pytest

from pipeline.documents.notation import in_symbol_font


@pytest.mark.parametrize(
    ("font", "text", "seen"),
    [
        ("Symbol", "5 m", "5 μ"),
        ("Symbol", "\uf06d\uf020\uf0b1\uf0a3\uf0b3\uf0b0", "μ ±≤≥°"),
        ("ABCDEF+SymbolMT", "\uf044", "Δ"),
        ("Symbol", "μ≤\xa0", "μ≤\xa0"),
        ("Wingdings", "üû\uf0fe\uf0a8\uf0e0Œ", "✓✗☑☐→❶"),
        ("Wingdings-Regular", "\uf03a", "•"),
        ("Wingdings 2", "PR£", "✓☑☐"),
        ("Wingdings 3", "pq", "▲▼"),
        ("Webdings", "ar", "✓✗"),
        ("Zapf Dingbats", "48", "✔✘"),
        ("Segoe UI Symbol", "m", "m"),
        ("", "m\uf06d", "m\uf06d"),
    ],
)
def test_text_is_read_as_its_font_draws_it(font, text, seen):
    assert in_symbol_font(font, text) == seen
