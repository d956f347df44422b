import pytest

from omni_serve.config import schema


@pytest.mark.parametrize(
    "section", ["Pipeline", "Tasks", "Stage", "Input", "Sampling", "Limits", "Supervision"]
)
def test_every_key_has_a_description_for_the_manual(section):
    fields = getattr(schema, section).model_fields
    assert [name for name, field in fields.items() if not field.description] == []
