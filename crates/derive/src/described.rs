//! Expands a struct that serde writes into an account of the object that it becomes.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Attribute, Expr, ExprLit, Field, ItemStruct, Lit, Meta, Token};

use crate::block::pascal_case;
use crate::option_name;

pub(crate) fn expand(item: &ItemStruct) -> syn::Result<TokenStream> {
    let is_pascal = match serde_option(&item.attrs, "rename_all")?.as_deref() {
        None => false,
        Some("PascalCase") => true,
        Some(_) => return Err(syn::Error::new_spanned(&item.ident, "only PascalCase is known here")),
    };
    let members = item.fields.iter().map(|field| member(field, is_pascal)).collect::<syn::Result<Vec<_>>>()?;
    let ident = &item.ident;
    let name = ident.to_string();
    let name = name.strip_suffix("View").unwrap_or(&name);
    let (parameters, arguments, bounds) = item.generics.split_for_impl();
    Ok(quote! {
        impl #parameters crate::form::Described for #ident #arguments #bounds {
            fn form() -> crate::form::Form {
                #[allow(unused_imports)]
                use crate::form::{Member, Presence, Probe, Undescribed as _};
                crate::form::Form::Object(#name, || vec![#(#members)*])
            }
        }
    })
}

fn member(field: &Field, is_pascal: bool) -> syn::Result<TokenStream> {
    let ident = field.ident.as_ref().ok_or_else(|| syn::Error::new_spanned(field, "a field needs a name"))?;
    let option = |name| serde_option(&field.attrs, name);
    if option("skip")?.is_some() {
        return Ok(TokenStream::new());
    }
    let own = syn::ext::IdentExt::unraw(ident).to_string();
    let name = option("rename")?.unwrap_or_else(|| if is_pascal { pascal_case(&own) } else { own });
    let presence = match (option("flatten")?, option("skip_serializing_if")?) {
        (Some(_), _) => quote!(Flattened),
        (_, Some(_)) => quote!(Sometimes),
        _ => quote!(Always),
    };
    let ty = &field.ty;
    let form = match option("serialize_with")? {
        Some(_) => quote!(crate::form::Form::Any),
        None => quote!(Probe::<#ty>::form()),
    };
    Ok(quote!(Member { name: #name, presence: Presence::#presence, form: #form },))
}

/// The text of `#[serde(wanted = "text")]`, or an empty one for a bare `#[serde(wanted)]`.
fn serde_option(attributes: &[Attribute], wanted: &str) -> syn::Result<Option<String>> {
    let mut found = None;
    for attribute in attributes.iter().filter(|it| matches!(&it.meta, Meta::List(list) if list.path.is_ident("serde")))
    {
        attribute.parse_nested_meta(|option| {
            let value = if option.input.peek(Token![=]) { Some(option.value()?.parse()?) } else { None };
            if option_name(&option)? == wanted {
                found = Some(match value {
                    Some(Expr::Lit(ExprLit { lit: Lit::Str(text), .. })) => text.value(),
                    _ => String::new(),
                });
            }
            Ok(())
        })?;
    }
    Ok(found)
}
