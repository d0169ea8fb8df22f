"""A conversational flow: one kickoff for each message."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from crewai.events import FlowFinishedEvent, FlowStartedEvent, crewai_event_bus
from crewai.experimental.conversational import ConversationConfig, ConversationState
from crewai.flow import ChatState, Flow, RouterConfig, human_feedback, listen, persist, start
from crewai.flow.conversation import prepare_conversational_turn

from tests.compat.helpers import script


def support(**settings):
    @ConversationConfig(**settings)
    class Support(Flow[ConversationState]):
        @listen("order")
        def handle_order(self):
            """Where an order is."""
            self.append_agent_result("tracker", "Parcel 7")
            return "On its way."

    return Support


def said(flow):
    return [each["content"] for each in flow.conversation_messages]


def test_a_model_routes_each_message_and_the_replies_are_kept():
    llm = script('{"intent": "order"}', "no such route", "Tomorrow.", "end")
    flow = support(llm=llm, system_prompt="Be kind.")()
    replies = [flow.handle_turn(text) for text in ("My order?", "When?", "Bye.")]
    assert replies == ["On its way.", "Tomorrow.", "Conversation ended."]
    assert said(flow)[:4] == ["My order?", "On its way.", "When?", "Tomorrow."] and flow.state.ended
    assert "- order: Where an order is." in llm.requests[0].text
    assert [each.content for each in llm.requests[2].messages] == ["Be kind.", *said(flow)[:3]]
    assert flow.build_agent_context("tracker")[-1]["content"] == "Parcel 7"


def test_the_flows_own_first_steps_end_before_it_routes():
    class Prepared(support()):
        @start()
        def sign_in(self):
            pass

        @listen(sign_in)
        def load(self):
            self.state.session_ready = True

        def route_turn(self, context):
            return "order" if self.state.session_ready else "end"

    assert Prepared().handle_turn("Hello") == "On its way."


def test_a_saved_session_goes_on_in_a_new_instance():
    kind = persist()(support(default_intents=["order"], intent_llm=script("order", "order")))
    kind().handle_turn("One?", session_id="ann")
    flow = kind()
    flow.handle_turn("Two?", session_id="ann")
    assert said(flow) == ["One?", "On its way.", "Two?", "On its way."]
    assert [each.role for each in flow.state.messages] == ["user", "assistant"] * 2


def test_sessions_on_one_instance_do_not_see_one_another():
    flow, heard = support(intent_llm=script(*["order"] * 3))(), []
    for session, text in [("ann", "Secret"), ("bob", "Hello"), ("ann", "Again")]:
        flow.handle_turn(text, session_id=session)
        heard.append(said(flow)[::2])
    assert heard == [["Secret"], ["Hello"], ["Secret", "Again"]]


def test_a_turn_with_no_session_id_is_a_session_too():
    flow = support(intent_llm=script(*["order"] * 3))()
    flow.handle_turn("Secret")
    first = flow.state.id
    flow.handle_turn("Hello", session_id="bob")
    assert said(flow)[::2] == ["Hello"]
    flow.handle_turn("Again", session_id=first)
    assert said(flow)[::2] == ["Secret", "Again"]


def test_feedback_and_answers_stay_in_their_session(monkeypatch):
    class Desk(Flow):
        conversational = True

        def route_turn(self, context):
            return context["current_user_message"]

        @listen("refund")
        @human_feedback(message="Right?")
        def prepare(self):
            return self.ask("Your card?")

        @listen("status")
        def report(self, given):
            return given, len(self.human_feedback_history), len(self.input_history)

    monkeypatch.setattr("builtins.input", lambda _: "4111")
    flow = Desk()
    flow.handle_turn("refund", session_id="ann")
    assert flow.handle_turn("status", session_id="bob") == ("status", 0, 0)
    assert flow.handle_turn("status", session_id="ann")[1:] == (1, 1)


def test_a_turn_is_refused_while_another_is_under_way():
    class Slow(support()):
        def route_turn(self, context):
            began.set()
            assert may_end.wait(10)
            return "order"

    flow, began, may_end = Slow(), threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(flow.handle_turn, "Secret", session_id="ann")
        assert began.wait(10)
        with pytest.raises(ValueError, match="an instance for each session"):
            flow.handle_turn("Hello", session_id="bob")
        may_end.set()
    assert (turn.result(), said(flow)) == ("On its way.", ["Secret", "On its way."])
    flow.handle_turn("Hello", session_id="bob")
    assert said(flow) == ["Hello", "On its way."]


def test_chat_reads_until_the_person_leaves_and_is_one_flow_to_listeners():
    heard, shown, typed = [], [], iter(["One", "", "Two", "QUIT"])
    for kind in (FlowStartedEvent, FlowFinishedEvent):
        crewai_event_bus.on(kind)(lambda _, event: heard.append(event.type))
    flow = support(intent_llm=script("order", "order"))()
    flow.chat(input_fn=lambda _: next(typed), output_fn=shown.append, assistant_prefix="")
    assert (shown, heard) == (["On its way."] * 2, ["flow_started", "flow_finished"])


def test_a_streamed_turn_has_its_messages():
    with support(intent_llm=script("order"))().stream_turn("My order?") as stream:
        assert [each.event["content"] for each in stream.messages] == ["My order?", "On its way."]
    assert stream.result == "On its way."


def test_a_plain_flow_takes_no_turns_but_can_keep_messages():
    flow = Flow(initial_state=ChatState)
    with pytest.raises(ValueError, match="conversational = True"):
        flow.handle_turn("Hello")
    prepare_conversational_turn(flow, user_message="Hi", intents=["a", "b"], intent_llm=script("b"))
    assert (flow.state.messages, flow.state.last_intent) == (
        [{"role": "user", "content": "Hi"}],
        "b",
    )


def test_a_message_that_the_history_answers_goes_to_the_model_for_that():
    llm, history = script("It is 42."), script("answer_from_history", "I said 42.")

    @ConversationConfig(llm=llm, answer_from_history_llm=history, answer_from_history_prompt="Hi.")
    class Chat(Flow):
        pass

    chat = Chat()
    assert [chat.handle_turn("Which?"), chat.handle_turn("Again?")] == ["It is 42.", "I said 42."]
    assert history.requests[1].messages[0].content == "Hi."


def test_a_routers_own_model_gets_the_response_format_by_the_name_that_it_takes():
    class Picker:
        def call(self, messages, response_format=None):
            return response_format(intent="end")

    @ConversationConfig(router=RouterConfig(llm=Picker(), response_format=dict))
    class Chat(Flow):
        pass

    assert Chat().handle_turn("Bye.") == "Conversation ended."
