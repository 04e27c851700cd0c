//! Expands an enum into a closed set of words.

use proc_macro2::TokenStream;
use quote::quote;
use syn::parse::Parser;
use syn::{ItemEnum, parse_quote};

use crate::{option_name, option_text, take_options};

pub(crate) fn expand(options: TokenStream, mut item: ItemEnum) -> syn::Result<TokenStream> {
    let mut upper = false;
    syn::meta::parser(|option| {
        upper = option_name(&option)? == "upper";
        if upper { Ok(()) } else { Err(option.error("unknown option")) }
    })
    .parse2(options)?;

    let mut words = Vec::new();
    let mut formats = Vec::new();
    for variant in &mut item.variants {
        let name = variant.ident.to_string();
        let mut word = if upper { name.to_uppercase() } else { snake_case(&name) };
        let mut since: syn::LitInt = parse_quote!(1);
        take_options(&mut variant.attrs, |option| {
            match option_name(&option)?.as_str() {
                "word" => word = option_text(&option)?,
                "since" => since = option.value()?.parse()?,
                _ => return Err(option.error("unknown option")),
            }
            Ok(())
        })?;
        formats.push(since);
        variant.attrs.push(parse_quote!(#[serde(rename = #word)]));
        if words.is_empty() {
            variant.attrs.push(parse_quote!(#[default]));
        }
        words.push(word);
    }

    let name = &item.ident;
    let variants: Vec<_> = item.variants.iter().map(|variant| &variant.ident).collect();
    Ok(quote! {
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        #item

        impl #name {
            /// The word that a job uses for this value.
            pub const fn as_str(self) -> &'static str {
                match self { #(Self::#variants => #words),* }
            }
        }

        crate::job::json_schema::impl_json_schema!(#name);

        impl std::fmt::Display for #name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for #name {
            type Err = crate::job::schema::UnknownWord;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                crate::job::schema::choose(text, &[#(#words),*]).map(|index| [#(Self::#variants),*][index])
            }
        }

        impl crate::job::schema::Spec for #name {
            const SHAPE: crate::job::schema::Shape = crate::job::schema::Shape::Choice(&[#(#words),*]);

            fn format_for(&self, _: crate::job::schema::Reader) -> crate::Format {
                crate::Format::up_to(match self { #(Self::#variants => #formats),* })
            }
        }
    })
}

fn snake_case(pascal: &str) -> String {
    let mut snake = String::new();
    for letter in pascal.chars() {
        if letter.is_uppercase() && !snake.is_empty() {
            snake.push('_');
        }
        snake.push(letter.to_ascii_lowercase());
    }
    snake
}
