"""Running a job on several processes: agreeing on it, dividing it and gathering its results."""
