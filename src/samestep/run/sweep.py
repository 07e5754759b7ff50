from samestep.commands.sweep import Summary
