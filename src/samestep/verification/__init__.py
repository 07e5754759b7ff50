"""`debug=verify` and `samestep.verify`: short trial runs that show whether some code keeps the promise."""
