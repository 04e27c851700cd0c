//! Expands a struct into a block with a schema.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::parse::Parser;
use syn::{Expr, ExprArray, ExprLit, Ident, ItemStruct, Lit, LitInt, Type, parse_quote};

use crate::{option_name, option_text, take_options};

/// Options that just set the flag of the same name in the field's schema.
const FLAGS: [&str; 5] = ["label", "required", "zero_is_unset", "run_time", "in_place"];

struct Field {
    ident: Ident,
    ty: Type,
    hcl: Vec<String>,
    json: String,
    default: Option<Expr>,
    flags: Vec<Ident>,
    /// The format that added the field; `None` if it has always been there.
    since: Option<LitInt>,
    servers_only: bool,
}

pub(crate) fn expand(options: TokenStream, mut item: ItemStruct) -> syn::Result<TokenStream> {
    let mut dropped: ExprArray = parse_quote!([]);
    let mut root = false;
    let mut snake = false;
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

    let name = &item.ident.clone();
    let fields = item.fields.iter_mut().map(|field| Field::take(name, field, snake));
    let fields = fields.collect::<syn::Result<Vec<_>>>()?;
    let default_tests = fields.iter().filter_map(Field::default_test);
    let formats = fields.iter().map(Field::format);
    let downgrades = fields.iter().map(Field::downgrade);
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

            fn format_for(&self, reader: crate::job::schema::Reader) -> crate::Format {
                crate::Format::One #(.max(#formats))*
            }

            fn downgrade(&mut self, format: crate::Format) {
                #(#downgrades)*
            }
        }

        impl #name {
            #(#default_tests)*
        }

        crate::job::json_schema::impl_json_schema!(#name);

        #by_field
        #shared_serde
    })
}

/// Serde impls that go through `erased_serde`. The decoder for a whole job is over a megabyte of code, and a generic
/// one would be compiled again for each data format in each crate that reads a job.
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
    let arms = fields.iter().map(|field @ Field { ident, json, .. }| {
        let is_default = field.default_test_name();
        let guard = field.since.as_ref().map(|_| quote!(if !Self::#is_default(&self.#ident)));
        quote!(#json #guard => serde_json::json!(self.#ident))
    });
    quote! {
        impl #name {
            pub(crate) fn field_json(&self, key: &str) -> serde_json::Value {
                match key { #(#arms,)* _ => serde_json::Value::Null }
            }
        }
    }
}

impl Field {
    /// Reads a field's `#[spec]` options, and replaces them with serde's.
    fn take(block: &Ident, field: &mut syn::Field, snake: bool) -> syn::Result<Self> {
        let ident = field.ident.clone().ok_or_else(|| syn::Error::new_spanned(&field, "a field needs a name"))?;
        let json = if snake { ident.to_string() } else { pascal_case(&ident.to_string()) };
        let ty = field.ty.clone();
        let mut this =
            Self { ident, ty, hcl: vec![], json, default: None, flags: vec![], since: None, servers_only: false };
        let mut json_only = false;
        take_options(&mut field.attrs, |option| {
            match option_name(&option)?.as_str() {
                "hcl" => this.hcl.push(option_text(&option)?),
                "json" => this.json = option_text(&option)?,
                "json_only" => json_only = true,
                "since" => this.since = Some(option.value()?.parse()?),
                "servers_only" => this.servers_only = true,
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
        if this.since.is_some() {
            let test = format!("{block}::{}", this.default_test_name());
            field.attrs.push(parse_quote!(#[serde(skip_serializing_if = #test)]));
        } else if this.servers_only {
            return Err(syn::Error::new_spanned(&field, "`servers_only` needs `since`"));
        }
        Ok(this)
    }

    fn default_value(&self) -> TokenStream {
        match &self.default {
            Some(Expr::Lit(ExprLit { lit: Lit::Str(text), .. })) => {
                quote!(#text.parse().expect("a declared default is well formed"))
            }
            Some(value) => quote!(#value),
            None => quote!(Default::default()),
        }
    }

    fn initializer(&self) -> TokenStream {
        let ident = &self.ident;
        let value = self.default_value();
        quote!(#ident: #value)
    }

    fn default_test_name(&self) -> Ident {
        format_ident!("is_default_{}", self.ident)
    }

    fn default_test(&self) -> Option<TokenStream> {
        self.since.as_ref()?;
        let ty = &self.ty;
        let name = self.default_test_name();
        let value = self.default_value();
        Some(quote! {
            #[allow(clippy::ptr_arg, clippy::ref_option)]
            fn #name(value: &#ty) -> bool {
                let default: #ty = #value;
                *value == default
            }
        })
    }

    /// An expression for the format that `reader` needs for this field's value.
    fn format(&self) -> TokenStream {
        let Self { ident, servers_only, .. } = self;
        let inner = quote!(crate::job::schema::Spec::format_for(&self.#ident, reader));
        let Some(since) = &self.since else { return inner };
        let is_default = self.default_test_name();
        quote! {
            if Self::#is_default(&self.#ident) || !reader.reads(#servers_only) {
                crate::Format::One
            } else {
                crate::Format::up_to(#since).max(#inner)
            }
        }
    }

    fn downgrade(&self) -> TokenStream {
        let ident = &self.ident;
        let inner = quote!(crate::job::schema::Spec::downgrade(&mut self.#ident, format););
        let Some(since) = &self.since else { return inner };
        let value = self.default_value();
        quote!(if format.number() < #since { self.#ident = #value; } else { #inner })
    }

    fn schema(&self) -> TokenStream {
        let Self { ty, hcl, json, flags, .. } = self;
        let since = self.since.iter();
        quote! {
            crate::job::schema::Field {
                #(since: crate::Format::up_to(#since),)*
                #(#flags: true,)*
                ..crate::job::schema::Field::new(&[#(#hcl),*], #json, <#ty as crate::job::schema::Spec>::SHAPE)
            }
        }
    }
}

fn pascal_case(snake: &str) -> String {
    let capitalized = |word: &str| word.split_at_checked(1).map(|(first, rest)| first.to_uppercase() + rest);
    snake.split('_').filter_map(capitalized).collect()
}
