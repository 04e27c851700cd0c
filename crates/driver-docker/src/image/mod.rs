//! Images: their names, how they are fetched, who may run them, and when they are removed.

mod cache;
mod credentials;
mod fetch;
mod name;
mod origin;
mod registry;

pub(crate) use cache::{ImageLease, Images};
pub(crate) use credentials::{CredentialError, find_credentials};
pub(crate) use fetch::{FetchError, ImageSource};
pub(crate) use name::ImageName;
pub(crate) use origin::ImageOrigin;
pub(crate) use registry::is_inside_node;
