"""`optimum-cli inc`: one file a command. The flags are in optimum/commands/register/, which must stay light."""
