// Exchanges a token, or the one-time token of a link, for a session.

import { whileBusy } from "./actions.js";
import { call, keepSessionKey } from "./api.js";

export default function signIn(form) {
  const here = new URL(location);
  const link = here.searchParams.get("ott");
  here.searchParams.delete("ott");
  history.replaceState(null, "", here);

  const open = (proof) =>
    whileBusy(form, async () => {
      keepSessionKey((await call("PUT", "/ui/session", proof)).Key);
      if (here.pathname === "/ui/sign-in") location.replace("/ui");
      else location.reload();
    });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    open({ Token: form.elements.token.value });
  });
  if (link) open({ OneTimeToken: link });
}
