//! Facts about a graph, which the passes and the emitter ask for. Nothing here changes a graph.

pub(crate) mod blame;
pub(crate) mod kv_cache;
pub(crate) mod liveness;
pub(crate) mod uses;
