import re
from argparse import ArgumentParser

import pytest

from optimum.commands.register.register_optimum_inc import INCCommand
from tests.manual.pages import ROOT

INTRODUCTION, *SECTIONS = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8").split("\n## ")


def flags_in(text):
    return set(re.findall(r"(?<![\w#-])--?[a-z][a-z-]*", text))


@pytest.mark.parametrize("command", INCCommand.SUBCOMMANDS, ids=lambda command: command.name)
def test_a_commands_section_names_all_of_its_flags_and_no_others(command):
    command.subcommand_class.parse_args(parser := ArgumentParser(add_help=False))
    options = [set(action.option_strings) for action in parser._actions if action.option_strings]
    (section,) = (section for section in SECTIONS if section.startswith(f"{command.name}\n"))
    assert [spellings for spellings in options if not spellings & flags_in(INTRODUCTION + section)] == []
    assert flags_in(section) - set().union(*options) == set()
