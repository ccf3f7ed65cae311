mod delivery;
mod generations;
mod holds;
mod keep_reasons;
mod retention;
mod tracking;
