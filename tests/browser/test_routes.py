import json
from http.cookiejar import CookieJar
from urllib.error import HTTPError
from urllib.request import HTTPCookieProcessor, ProxyHandler, Request, build_opener

import pytest

READS = ["kernels/a-kernel", "kernels/a-kernel/outputs", "clusters", "examples"]
WRITES = ["runs/a_run/stop", "clusters/a-cluster/terminate", "examples/nothing"]


def status(opener, url, body=None, **headers):
    try:
        with opener.open(Request(url, body and json.dumps(body).encode(), headers), timeout=60) as reply:
            return reply.status
    except HTTPError as error:
        return error.code


def test_each_needs_a_login_and_each_write_the_xsrf_token(shared_lab):
    stranger, cookies = build_opener(ProxyHandler({})), CookieJar()
    user, base, body = build_opener(ProxyHandler({}), HTTPCookieProcessor(cookies)), f"{shared_lab.url}/dlnb", {"a": 1}
    assert status(user, f"{shared_lab.url}/lab?token={shared_lab.token}") == 200
    xsrf = {"X-XSRFToken": next(cookie.value for cookie in cookies if cookie.name == "_xsrf")}
    assert [status(stranger, f"{base}/{route}") for route in READS] == [403] * 4
    assert [status(user, f"{base}/{route}") for route in READS] == [404, 404, 200, 200]
    matching = {"X-XSRFToken": "abcd", "Cookie": "_xsrf=abcd"}
    assert [status(stranger, f"{base}/{route}", body, **matching) for route in WRITES] == [403] * 3
    assert [status(user, f"{base}/{route}", body) for route in WRITES] == [403] * 3
    assert [status(user, f"{base}/{route}", body, **xsrf) for route in WRITES] == [410, 404, 404]
    assert status(user, shared_lab.url.removesuffix("/user/ada") + "/dlnb/examples") == 404


@pytest.mark.parametrize(("folder", "code"), [("..", 404), ("absent", 404), (7, 400)])
def test_an_example_goes_only_into_a_folder_that_is_served(shared_lab, folder, code):
    with pytest.raises(HTTPError) as refusal:
        shared_lab.ask("POST", "dlnb/examples/tour", {"folder": folder})
    assert refusal.value.code == code and not (shared_lab.home / "tour.ipynb").exists()
