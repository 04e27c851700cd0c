//! Expands a struct into a block with a schema.

use proc_macro2::TokenStream;
use quote::quote;
use syn::parse::Parser;
use syn::{Expr, ExprArray, ExprLit, Ident, ItemStruct, Lit, Type, parse_quote};

use crate::{option_name, option_text, take_options};

/// The options that only set the schema's flag of the same name.
const FLAGS: [&str; 5] = ["label", "required", "zero_is_unset", "run_time", "in_place"];

struct Field {
    ident: Ident,
    ty: Type,
    hcl: Vec<String>,
    json: String,
    default: Option<Expr>,
    flags: Vec<Ident>,
}

pub(crate) fn expand(options: TokenStream, mut item: ItemStruct) -> syn::Result<TokenStream> {
    let (mut dropped, mut root, mut snake): (ExprArray, bool, bool) = (parse_quote!([]), false, false);
    syn::meta::parser(|option| {
        match option_name(&option)?.as_str() {
            "dropped" => dropped = option.value()?.parse()?,
            "root" => root = true,
            "snake" => snake = true,
            _ => return Err(option.error("unknown option")),
        }
        Ok(())
    })
    .parse2(options)?;

    let fields = item.fields.iter_mut().map(|field| Field::take(field, snake)).collect::<syn::Result<Vec<_>>>()?;
    let name = &item.ident;
    let defaults = fields.iter().map(Field::initializer);
    let schemas = fields.iter().map(Field::schema);
    let by_field = root.then(|| field_json(name, &fields));
    let (inherent, shared_serde) = root.then(|| (quote!(#[serde(remote = "Self")]), shared_serde(name))).unzip();
    Ok(quote! {
        #[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #inherent
        #item

        #[allow(clippy::derivable_impls)]
        impl Default for #name {
            fn default() -> Self {
                Self { #(#defaults),* }
            }
        }

        impl crate::job::schema::Spec for #name {
            const SHAPE: crate::job::schema::Shape = crate::job::schema::Shape::Block(&crate::job::schema::Schema {
                name: stringify!(#name),
                fields: &[#(#schemas),*],
                dropped: &#dropped,
            });
        }

        #by_field
        #shared_serde
    })
}

/// A decoder for the whole specification is over a megabyte of code, and would be compiled again for every format in
/// every crate that reads one. This one is compiled once.
fn shared_serde(name: &Ident) -> TokenStream {
    quote! {
        impl #name {
            #[inline(never)]
            fn deserialize_erased(from: &mut dyn erased_serde::Deserializer<'_>) -> erased_serde::Result<Self> {
                Self::deserialize(from)
            }
        }

        impl<'de> serde::Deserialize<'de> for #name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                Self::deserialize_erased(&mut <dyn erased_serde::Deserializer>::erase(from))
                    .map_err(serde::de::Error::custom)
            }
        }

        impl serde::Serialize for #name {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                Self::serialize(self, to)
            }
        }
    }
}

fn field_json(name: &Ident, fields: &[Field]) -> TokenStream {
    let arms = fields.iter().map(|Field { ident, json, .. }| quote!(#json => serde_json::json!(self.#ident)));
    quote! {
        impl #name {
            pub(crate) fn field_json(&self, key: &str) -> serde_json::Value {
                match key { #(#arms,)* _ => serde_json::Value::Null }
            }
        }
    }
}

impl Field {
    /// Reads a field's options, and puts serde's in their place.
    fn take(field: &mut syn::Field, snake: bool) -> syn::Result<Self> {
        let ident = field.ident.clone().ok_or_else(|| syn::Error::new_spanned(&field, "a field needs a name"))?;
        let json = if snake { ident.to_string() } else { pascal_case(&ident.to_string()) };
        let mut this = Self { ident, ty: field.ty.clone(), hcl: vec![], json, default: None, flags: vec![] };
        let mut json_only = false;
        take_options(&mut field.attrs, |option| {
            match option_name(&option)?.as_str() {
                "hcl" => this.hcl.push(option_text(&option)?),
                "json" => this.json = option_text(&option)?,
                "json_only" => json_only = true,
                "default" => this.default = Some(option.value()?.parse()?),
                flag if FLAGS.contains(&flag) => this.flags.push(option.path.require_ident()?.clone()),
                _ => return Err(option.error("unknown option")),
            }
            Ok(())
        })?;
        if this.hcl.is_empty() && !json_only {
            this.hcl.push(this.ident.to_string());
        }
        let json = &this.json;
        field.attrs.push(parse_quote!(#[serde(rename = #json)]));
        Ok(this)
    }

    fn initializer(&self) -> TokenStream {
        let ident = &self.ident;
        match &self.default {
            Some(Expr::Lit(ExprLit { lit: Lit::Str(text), .. })) => {
                quote!(#ident: #text.parse().expect("a declared default is well formed"))
            }
            Some(value) => quote!(#ident: #value),
            None => quote!(#ident: Default::default()),
        }
    }

    fn schema(&self) -> TokenStream {
        let Self { ty, hcl, json, flags, .. } = self;
        quote! {
            crate::job::schema::Field {
                #(#flags: true,)*
                ..crate::job::schema::Field::new(&[#(#hcl),*], #json, <#ty as crate::job::schema::Spec>::SHAPE)
            }
        }
    }
}

pub(crate) fn pascal_case(snake: &str) -> String {
    let capitalized = |word: &str| word.split_at_checked(1).map(|(first, rest)| first.to_uppercase() + rest);
    snake.split('_').filter_map(capitalized).collect()
}
