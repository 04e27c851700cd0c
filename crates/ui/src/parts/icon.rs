//! Icons, each one path on a grid of 20.

use maud::{Markup, Render, html};

#[derive(Clone, Copy)]
pub(crate) struct Icon(&'static str);

impl Icon {
    pub(crate) const OVERVIEW: Self = Self("M2.5 10.5h3.5l2.5-6 3.5 11 2.2-5h3.3");
    pub(crate) const JOBS: Self = Self("M10 2.5l7 3.7v7.6l-7 3.7-7-3.7V6.2zM3 6.2l7 3.8 7-3.8M10 10v7.5");
    pub(crate) const NODES: Self = Self("M3 3h5.5v5.5H3zM11.5 3H17v5.5h-5.5zM3 11.5h5.5V17H3zM11.5 11.5H17V17h-5.5z");
    pub(crate) const SERVICES: Self = Self("M7 2.5V6M13 2.5V6M4.5 6h11v3a5.5 5.5 0 0 1-11 0zM10 14.5v3");
    pub(crate) const VOLUMES: Self =
        Self("M4 5c0-3.3 12-3.3 12 0s-12 3.3-12 0v10c0 3.3 12 3.3 12 0V5M4 10c0 3.3 12 3.3 12 0");
    pub(crate) const LOCK: Self = Self("M4 9h12v8H4zM6.5 9V6.5a3.5 3.5 0 0 1 7 0V9M10 12v2");
    pub(crate) const SERVERS: Self = Self("M3 3.5h14v5H3zM3 11.5h14v5H3zM6 6h.1M6 14h.1");
    pub(crate) const KEY: Self = Self("M9 11a3.5 3.5 0 1 0 .1.1L17 3M14 6l2.5 2.5");
    pub(crate) const THEME: Self = Self("M16.5 12A7 7 0 0 1 8 3.5a7 7 0 1 0 8.5 8.5z");
    pub(crate) const LEAVE: Self = Self("M8 3.5H4v13h4M13 6.5l3.5 3.5-3.5 3.5M16.5 10H8");
    pub(crate) const OUTSIDE: Self = Self("M8 4H4v12h12v-4M12 4h4v4M16 4l-7 7");
    pub(crate) const SEARCH: Self = Self("M13 13a5.6 5.6 0 1 0-.1.1L17 17");
}

impl Render for Icon {
    fn render(&self) -> Markup {
        html! { svg.icon viewBox="0 0 20 20" aria-hidden="true" { path d=(self.0) {} } }
    }
}
