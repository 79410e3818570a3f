//! What a model says about itself.

use std::collections::BTreeMap;

/// What a model's file says about the model. Text that the file leaves out is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// The name of the tool that wrote the model.
    pub producer_name: String,
    /// The version of the tool that wrote the model.
    pub producer_version: String,
    /// The namespace of the model's authors, such as `org.example`.
    pub domain: String,
    /// The version number that the authors gave the model.
    pub version: i64,
    /// The authors' description of the model.
    pub description: String,
    /// The name of the model's graph.
    pub graph_name: String,
    /// The description of the model's graph.
    pub graph_description: String,
    /// Other text that is attached to the model, by key, such as class names or a vocabulary.
    pub properties: BTreeMap<String, String>,
}
