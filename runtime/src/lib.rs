//! Neural-network training where no graph outlives its step.
