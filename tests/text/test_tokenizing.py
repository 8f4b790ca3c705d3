"""A tokenizer that is written in Python travels, tokenizes and is exported like any other."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from helpers import CPU, train
from texts import VOCABULARY, of_text

import fade_flower
from fade_flower.app.runs.export import export
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.trained import read_trained
from fade_flower.methods.text.inputs import PADDING
from fade_flower.methods.text.samples import Texts
from fade_flower.methods.text.tokenizing import tokenizer_from, written

pytestmark = pytest.mark.slow


def test_a_run_keeps_a_tokenizer_that_is_written_in_python():
    settings = of_text() | {"num-server-rounds": 1, "text-length": 5, "edit-samples": 0}
    for file in Path("encoder").glob("tokenizer*"):
        file.unlink()
    Path("vocab.txt").write_text("\n".join(VOCABULARY))
    transformers.BertJapaneseTokenizer("vocab.txt", mask_token="[UNK]").save_pretrained("encoder")
    run = train("run", settings)
    shutil.rmtree("encoder")
    Path("vocab.txt").unlink()

    given = ["my cards", "why is the fee not cash", "漢"]
    texts = Texts.of(given, np.zeros(3), 5).for_model(read_trained(run)[1])
    expected = ["[CLS] my card ##s [SEP]", "[CLS] why is the [SEP]", "[CLS] [UNK] [SEP]"]
    rows = texts.compact(CPU).tolist()
    assert [" ".join(VOCABULARY[at] for at in row if at != PADDING) for row in rows] == expected
    assert texts.count_cut() == 1

    export(RunFolder(run), "out/")
    theirs = transformers.pipeline("text-classification", "out")(given, truncation=True)
    for each, found in zip(fade_flower.predict(run, given), theirs, strict=True):
        assert found == {"label": each.label, "score": pytest.approx(each.probability, abs=1e-4)}


@pytest.mark.parametrize("kind", ["PhobertTokenizer", "BertweetTokenizer"])
def test_its_merges_survive_the_journey_and_the_export(kind):
    Path("vocab.txt").write_text("he@@ 1\nllo 1\n")
    Path("bpe.codes").write_text("h e 5\nl l 4\nll o</w> 3\n")
    ours = tokenizer_from(written(getattr(transformers, kind).from_pretrained("."), Path()), 9)
    Path("out").mkdir()
    ours.save("out", {})
    exported = transformers.AutoTokenizer.from_pretrained("out")
    # Four special tokens come first: <s>, <pad>, </s> and <unk>.
    assert ours.tokens("hello x").ids == exported("hello x").input_ids == [0, 4, 5, 3, 2]
