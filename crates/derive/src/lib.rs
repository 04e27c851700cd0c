//! `#[spec]`, which gives a type of the job specification all that it needs from one declaration.
//!
//! The generated code names modules of `drover-model`, so is of use only there.

mod block;
mod choice;

use proc_macro::TokenStream;
use syn::{Attribute, Item, meta::ParseNestedMeta, parse_macro_input};

/// Makes a struct a block of the job specification, or an enum a closed set of words.
///
/// A struct gains `Debug`, `Clone`, `Eq`, `Default`, serde in the form of Nomad's API, and a schema. It takes:
///
/// | Option | Meaning |
/// |---|---|
/// | `dropped = ["A"]` | JSON keys that a server adds; they are accepted and left out |
/// | `snake` | JSON names are the fields' own, as in a driver's `config` |
/// | `root` | Also generate `field_json`, which serializes one field alone, and one decoder for all formats |
///
/// Its fields take:
///
/// | Option | Meaning |
/// |---|---|
/// | `hcl = "a"` | The name in HCL, if not the field's; repeat it for older spellings |
/// | `json = "A"` | The name in JSON, if not the field's in PascalCase |
/// | `json_only` | HCL has no such name |
/// | `default = EXPR` | The value when unset, if not the type's default; a string literal is parsed |
/// | `label` | In HCL it is the block's label |
/// | `required` | The block cannot be read without it |
/// | `zero_is_unset` | Nomad's clients send 0 to mean "not given" |
/// | `run_time` | `${...}` in it, at any depth, is filled in on the node |
/// | `in_place` | An edit to it, at any depth, leaves allocations running; any other edit replaces them |
/// | `since = 3` | The format that added it. At its default it is not stored or sent; otherwise the job needs that format |
/// | `servers_only` | With `since`: nodes do not act on it, so an older node is sent the job without it |
///
/// An enum gains `Copy`, `Ord`, `Hash`, `Display`, `FromStr`, `as_str` and serde. Its first variant is the default.
/// A variant's word is its name in snake_case, or in upper case under `#[spec(upper)]`, or its `#[spec(word = "=")]`.
/// A variant takes `since` too.
#[proc_macro_attribute]
pub fn spec(options: TokenStream, item: TokenStream) -> TokenStream {
    let expanded = match parse_macro_input!(item as Item) {
        Item::Struct(item) => block::expand(options.into(), item),
        Item::Enum(item) => choice::expand(options.into(), item),
        other => Err(syn::Error::new_spanned(other, "expected a struct or an enum")),
    };
    expanded.unwrap_or_else(syn::Error::into_compile_error).into()
}

/// Removes each `#[spec(...)]` from `attributes`, handing its options to `read`.
fn take_options(
    attributes: &mut Vec<Attribute>,
    mut read: impl FnMut(ParseNestedMeta<'_>) -> syn::Result<()>,
) -> syn::Result<()> {
    attributes
        .extract_if(.., |attribute| attribute.path().is_ident("spec"))
        .try_for_each(|attribute| attribute.parse_nested_meta(&mut read))
}

fn option_name(option: &ParseNestedMeta<'_>) -> syn::Result<String> {
    Ok(option.path.require_ident()?.to_string())
}

fn option_text(option: &ParseNestedMeta<'_>) -> syn::Result<String> {
    Ok(option.value()?.parse::<syn::LitStr>()?.value())
}
