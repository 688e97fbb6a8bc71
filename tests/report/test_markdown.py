import random

from markdown_it import MarkdownIt

from resnet_jax.report.document import Document, Point, Table
from resnet_jax.report.markdown import render_markdown


def test_markdown_shows_any_text_as_it_is():
    rng, parser = random.Random(0), MarkdownIt("commonmark").enable(["table", "strikethrough"])
    for _ in range(300):
        text = "".join(rng.choices("a1 \\`*_[]()<>&;|~#!-+=.:", k=rng.randint(1, 8))).strip() or "a"
        table = Table("t", text, {text: ""}, [[text]])
        document = Document(text, [text], points=[Point(text, [text])], tables=[table])
        inline = [t.children for t in parser.parse(render_markdown(document)) if t.type == "inline"]
        assert [[(c.type, c.content) for c in one] for one in inline] == [[("text", text)]] * 7
