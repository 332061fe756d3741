// Signing in and out. The token goes only into a header of one request.

const form = document.querySelector("#sign-in");

async function signIn(authorization) {
  const refusal = form.querySelector("#refusal");
  if (!isSecureContext) {
    refusal.textContent = "This address is plain HTTP and would expose your token; use https://.";
    return;
  }
  form.setAttribute("aria-busy", "true");
  try {
    const answer = await fetch("/console/session", { method: "POST", headers: { authorization } });
    if (answer.ok) {
      if (form.dataset.page === location.pathname + location.search) location.reload();
      else location.replace(form.dataset.page);
      return;
    }
    const refused = answer.status === 401;
    refusal.textContent = refused ? (await answer.json()).detail : "No answer; try again shortly.";
  } catch {
    refusal.textContent = "That could not be sent. Check the token and your connection.";
  }
  form.removeAttribute("aria-busy");
}

function redeemLink() {
  if (!location.pathname.endsWith("/sign-in") || !location.hash) return;
  const secret = location.hash.slice(1);
  history.replaceState(null, "", location.pathname);
  signIn(`Link ${secret}`);
}

if (form) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    // A token copied from a terminal may have been wrapped.
    const token = form.querySelector("#token").value.replace(/^\s*Bearer\s|\s/gi, "");
    signIn(`Bearer ${token}`);
  });
  addEventListener("hashchange", redeemLink);
  redeemLink();
}

document.querySelector("#sign-out")?.addEventListener("click", async () => {
  const answer = await fetch("/console/session", { method: "DELETE" }).catch(() => null);
  if (answer?.ok) location.assign("/console/");
  else alert("The service did not answer, so you are still signed in.");
});
