//! The domain `ai.onnx.ml`, in which scikit-learn, LightGBM, XGBoost and CatBoost are exported.
//!
//! Its specification leaves much open, above all for two classes. Converters write for ONNX Runtime, so that is followed.

mod attributes;
mod encoders;
mod linear;
mod preprocessing;
mod scores;
mod svm;
mod trees;

use crate::lower::operator::{Lowering, Operator, many, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("ArrayFeatureExtractor", preprocessing::extract).ml(),
    one("Binarizer", preprocessing::binarize).ml(),
    Operator::new("CategoryMapper", Lowering::Items(encoders::map_categories)).ml(),
    one("FeatureVectorizer", preprocessing::vectorize).ml(),
    one("Imputer", preprocessing::impute).ml(),
    Operator::new("LabelEncoder", Lowering::Items(encoders::encode_labels)).ml(),
    many("LinearClassifier", linear::classify).ml(),
    one("LinearRegressor", linear::regress).ml(),
    one("Normalizer", preprocessing::normalize).ml(),
    one("OneHotEncoder", encoders::one_hot).ml(),
    many("SVMClassifier", svm::classify).ml().limits("Probabilities are worked out on the CPU"),
    one("SVMRegressor", svm::regress).ml(),
    one("Scaler", preprocessing::scale).ml(),
    one("TreeEnsemble", trees::ensemble).ml().since(5).on_host().limits("No two trees may share a branch"),
    many("TreeEnsembleClassifier", trees::classify).ml().on_host(),
    one("TreeEnsembleRegressor", trees::regress).ml().on_host(),
    Operator::new("ZipMap", Lowering::Items(scores::zip_map)).ml().limits("Only as an output of the model"),
];
