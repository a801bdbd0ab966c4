"""A support agent settles a customer's requests by the shop's policy.

The tools do not enforce the policy. A refusal has to be recorded too, so doing nothing is never right.
"""

import json
import re
from collections.abc import Generator
from dataclasses import dataclass, field
from random import Random
from typing import Annotated, Any, Literal

from loadgen import Action, Call, Task, ToolError

from .grading import reports_all
from .people import email_of, people
from .support_desk_world import TODAY, Change, Order, Policy, Request, build_orders, build_policy, build_request

system_prompt = f"""You work at the support desk of an online shop. Today is {TODAY}. Each conversation is one message \
from a customer, who cannot answer questions and has already confirmed what they ask for.

Find the customer's account and orders, and read the policy for each request: its limits change often. The tools do \
not enforce the policy, and nothing can be undone, so decide before you act. Settle each request with exactly one \
action: carry it out, decline it or escalate it, as the policy says. Touch nothing else. Amounts are in cents.

Then reply to the customer without calling a tool. Say what happened to each request, and quote the confirmation code \
of every action, including those that declined or escalated a request."""


@dataclass(frozen=True)
class Desk:
    customer: dict[str, str]
    orders: list[Order]
    policy: Policy
    requests: list[Request]
    first_code: int
    changes: dict[str, Change] = field(default_factory=dict)  # by confirmation code

    def order(self, order_id: str) -> Order:
        for order in self.orders:
            if order.order_id == order_id.strip().upper():
                return order
        raise ToolError("no such order. Give an order_id from list_orders.")

    def record(self, action: str, order: Order, detail: str = "") -> dict[str, str]:
        code = f"CF-{self.first_code + len(self.changes)}"
        self.changes[code] = Change(action, order.order_id, detail)
        return {"order_id": order.order_id, "recorded": action, "confirmation": code}


def find_customer(desk: Desk, email: str) -> dict[str, str]:
    """Look up a customer's id and membership tier."""
    if email.strip().lower() != desk.customer["email"]:
        raise ToolError("no customer has that email address.")
    return desk.customer


def list_orders(desk: Desk, customer_id: str) -> list[Order]:
    """Give all of a customer's orders, with their items."""
    if customer_id.strip().upper() != desk.customer["customer_id"]:
        raise ToolError("no such customer. Give the customer_id from find_customer.")
    return desk.orders


def read_policy(desk: Desk, topic: Literal["cancellation", "address", "returns", "damage"]) -> str:
    """Read the current policy on one kind of request."""
    return desk.policy.section(topic)


def cancel_order(desk: Desk, order_id: str) -> dict[str, str]:
    """Cancel a whole order."""
    order = desk.order(order_id)
    order.status = "cancelled"
    return desk.record("cancel", order)


def change_address(desk: Desk, order_id: str, address: str) -> dict[str, str]:
    """Change where an order is delivered."""
    order = desk.order(order_id)
    if not 0 < len(address) <= 200:
        raise ToolError("an address has from 1 to 200 characters.")
    order.address = address
    return desk.record("address", order, address)


def refund_item(
    desk: Desk, order_id: str, sku: str, amount_cents: Annotated[int, "What the customer gets, after any fee."]
) -> dict[str, str]:
    """Refund one item of an order."""
    order = desk.order(order_id)
    item = next((item for item in order.items if item.sku == sku.strip().upper()), None)
    if item is None:
        raise ToolError(f"{order.order_id} has no item with that sku.")
    if not 0 < amount_cents <= item.paid_cents:
        raise ToolError(f"the amount must be from 1 to {item.paid_cents} cents.")
    return desk.record("refund", order, f"{item.sku} {amount_cents}")


def decline_request(
    desk: Desk, order_id: str, reason: Literal["already_shipped", "final_sale", "outside_window"]
) -> dict[str, str]:
    """Record that the policy does not allow a request."""
    return desk.record("decline", desk.order(order_id), reason)


def escalate(desk: Desk, order_id: str) -> dict[str, str]:
    """Hand a request to a supervisor."""
    return desk.record("escalate", desk.order(order_id))


tools = [find_customer, list_orders, read_policy, cancel_order, change_address, refund_item, decline_request, escalate]


def generate(rng: Random) -> Task[Desk]:
    [name], tier = people(rng, 1), rng.choice(("standard", "gold"))
    customer = {"customer_id": f"CUS-{rng.randint(1000, 9999)}", "name": name, "email": email_of(name), "tier": tier}
    orders, policy = build_orders(rng), build_policy(rng)
    requests = [build_request(rng, order, policy, tier) for order in rng.sample(orders, rng.randint(1, 4))]
    wishes = "\n\n".join(request.text for request in requests)
    prompt = f"From: {customer['email']}\n\nHello,\n\n{wishes}\n\nThank you,\n{name}"
    return Task(prompt, Desk(customer, orders, policy, requests, rng.randint(10_000, 90_000)))


def reference(task: Task[Desk]) -> Generator[Action, list[str], str]:
    requests = task.state.requests
    [found] = yield Action("I'll look up the sender's account.", Call("find_customer", email=task.prompt.split()[1]))
    customer = json.loads(found)
    [listing] = yield Action(
        f"This is a {customer['tier']} member. Next I need to find the orders in question.",
        Call("list_orders", customer_id=customer["customer_id"]),
    )
    topics = list(dict.fromkeys(request.kind for request in requests))
    sections = yield Action("I'll read the policy before I act.", *(Call("read_policy", topic=t) for t in topics))
    purchases = {item["name"]: order | item for order in json.loads(listing) for item in order["items"]}
    lines = []
    for request in requests:
        policy = sections[topics.index(request.kind)]
        verdict, call = _decide(request, purchases[request.product], customer["tier"], policy)
        [receipt] = yield Action(f"By the policy, the request about the {request.product} is to be {verdict}.", call)
        lines.append(f"- Your request about the {request.product} was {verdict}: {json.loads(receipt)['confirmation']}")
    return "\n".join([f"Hello {customer['name']}, here is the outcome, with confirmation codes.", *lines])


def grade(task: Task[Desk], answer: str) -> bool:
    return why_failed(task, answer) is None


def why_failed(task: Task[Desk], answer: str) -> str | None:
    desk = task.state
    made, wanted = map(_comparable, desk.changes.values()), (_comparable(r.outcome) for r in desk.requests)
    if sorted(made) != sorted(wanted):
        return "wrong_actions"
    return None if reports_all(answer, desk.changes) else "codes_not_quoted"


def _comparable(change: Change) -> Change:
    return change._replace(detail=" ".join(re.findall(r"\w+", change.detail.casefold())))


def _decide(request: Request, purchase: dict[str, Any], tier: str, policy: str) -> tuple[str, Call]:
    """What the policy's text says to do, given the order and the item as the tools showed them."""
    order_id, amount = purchase["order_id"], purchase["paid_cents"]
    limits = [int(figure) for figure in re.findall(r"(\d+) (?:days|cents)", policy)]
    if request.kind == "returns":
        standard_days, gold_days, fee = limits
        if purchase["final_sale"] or purchase["days_since_delivery"] > (gold_days if tier == "gold" else standard_days):
            reason = "final_sale" if purchase["final_sale"] else "outside_window"
            return "declined", Call("decline_request", order_id=order_id, reason=reason)
        amount -= 0 if tier == "gold" else fee
    elif request.kind == "damage":
        if amount > limits[0]:
            return "escalated", Call("escalate", order_id=order_id)
    elif purchase["status"] != "processing":
        return "declined", Call("decline_request", order_id=order_id, reason="already_shipped")
    elif request.kind == "address":
        return "carried out", Call("change_address", order_id=order_id, address=request.address)
    else:
        return "carried out", Call("cancel_order", order_id=order_id)
    return "refunded", Call("refund_item", order_id=order_id, sku=purchase["sku"], amount_cents=amount)
