"""A reader who types one message into the chat."""

from unittest import mock


def prepare(request):
    typing = mock.Mock(side_effect=["I was billed twice.", ""])
    request.getfixturevalue("monkeypatch").setattr("builtins.input", typing)
