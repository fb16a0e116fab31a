// Refetches the page periodically and patches only the changed nodes, preserving scroll position, focus and selection.

const REFRESH_INTERVAL_MS = 2000;
// Longer than the server's `PAGE_LOAD_TIMEOUT`.
const FETCH_TIMEOUT_MS = 15000;
const HTTP_SERVICE_UNAVAILABLE = 503;

const content = document.getElementById("content");
const errorBanner = document.getElementById("error");

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

// Siblings that are added or removed are identified by `data-key`.
function hasSameKey(node, newNode) {
  return node.nodeName === newNode.nodeName && node.dataset?.key === newNode.dataset?.key;
}

function patchNode(node, newNode) {
  if (node.isEqualNode(newNode)) return;
  if (node instanceof Text) {
    if (!isSelected(node)) node.data = newNode.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!newNode.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of newNode.attributes) node.setAttribute(name, value);
  patchChildren(node, newNode);
}

// No child is ever moved, since moving a node clears any text selection inside it.
function patchChildren(parent, newNode) {
  const unmatchedNodes = [...parent.childNodes];
  const removeUnselectedNodes = (nodes) => nodes.filter((node) => !isSelected(node)).forEach((node) => node.remove());
  for (const child of [...newNode.childNodes]) {
    const candidates = child instanceof Text ? unmatchedNodes.slice(0, 1) : unmatchedNodes;
    const matchIndex = candidates.findIndex((node) => hasSameKey(node, child));
    if (matchIndex < 0) {
      parent.insertBefore(child, unmatchedNodes[0] ?? null);
    } else {
      removeUnselectedNodes(unmatchedNodes.splice(0, matchIndex));
      patchNode(unmatchedNodes.shift(), child);
    }
  }
  removeUnselectedNodes(unmatchedNodes);
}

async function refreshPage() {
  // Keeps the displayed run selected, even when a newer one starts.
  const { run } = content.dataset;
  const url = run ? `?${new URLSearchParams({ run })}` : location.href;
  const response = await fetch(url, { signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  patchNode(errorBanner, page.getElementById("error"));
  if (response.status !== HTTP_SERVICE_UNAVAILABLE) {
    patchNode(content, page.getElementById("content"));
    document.title = page.title;
  }
}

document.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "nearest" });

for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_INTERVAL_MS));
  if (document.hidden) continue;
  await refreshPage().catch(() => {
    errorBanner.textContent = "The dashboard is unreachable. Is chunkline ui still running?";
  });
}
