"""What a person does on the server's page, and sees there."""


def shows(browser, selector, text):
    script = "const e = document.querySelector(arguments[0]);"
    script += "return e?.checkVisibility() && e.innerText.includes(arguments[1])"
    return browser.wait(script, selector, text)


def sign_in(browser, client, token="token-of-ann"):
    browser.open(client.url)
    shows(browser, "#sign-in", "token")
    browser.errors()  # The first look, with no token, was refused.
    browser.type("#token", token)
    browser.click("#sign-in button")


def choose(browser, text):
    shows(browser, "#runs", text)
    script = "[...document.querySelectorAll('#runs a')].find(a => a.text.includes(arguments[0]))"
    browser.run(f"{script}.click()", text)
    shows(browser, "#run", text)
